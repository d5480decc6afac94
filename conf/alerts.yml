# Prometheus rules for a node with [monitor], scraped under the job name "perinode".
groups:
  - name: perinode
    rules:
      - alert: PerinodeDown
        expr: up{job="perinode"} == 0 or absent(up{job="perinode"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The node does not answer. See `systemctl status perinode`.
      - alert: PerinodeStuck
        expr: perinode_alarm_seconds{kind!~"certificate|backup|pause|silence|clock|delivery held"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kind }}: {{ $labels.subject }}. {{ $labels.remedy }}."
      - alert: PerinodeNeedsAttention
        expr: perinode_alarm_seconds{kind=~"certificate|backup|pause|silence|clock|delivery held"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }}: {{ $labels.subject }}. {{ $labels.remedy }}."
      - alert: PerinodeDiskFilling
        expr: predict_linear(perinode_free_bytes[1d], 3 * 86400) < 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: At this rate the data directory's disk is full within three days.
      - alert: PerinodeQualityShift
        expr: perinode_quality_shifts > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A scanner's figures have shifted. See `perinode quality`.
