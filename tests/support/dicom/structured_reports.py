"""Reads values from a structured report without the product's code."""


def walk_content_items(dataset):
    for item in dataset.get("ContentSequence", ()):
        yield item
        yield from walk_content_items(item)


def get_sr_values(report, meaning):
    """Return the values of the items whose concept name has `meaning`."""
    values = []
    for item in walk_content_items(report):
        if item.ConceptNameCodeSequence[0].CodeMeaning == meaning:
            if item.ValueType == "NUM":
                values.append(float(item.MeasuredValueSequence[0].NumericValue))
            elif item.ValueType == "CODE":
                values.append(item.ConceptCodeSequence[0].CodeValue)
            else:
                values.append(item.get("TextValue") or item.get("UID") or item)
    return values
