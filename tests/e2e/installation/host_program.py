"""A program that uses Perinode as a library. It analyzes `ct`, and prints what changed as JSON."""

import gc
import json
import logging
import warnings
from pathlib import Path

import numba.extending
import pydicom
import pynetdicom


def get_library_settings():
    return [
        [logging.getLogger(name).level for name in ("pydicom", "highdicom", "pynetdicom")],
        pydicom.config.settings.reading_validation_mode,
        pydicom.config.settings.writing_validation_mode,
        [str(entry) for entry in warnings.filters if "dicom" in str(entry)],
        pynetdicom._config.LOG_HANDLER_LEVEL,
    ]


def count_compiled_signatures():
    gc.unfreeze()
    functions = filter(numba.extending.is_jitted, gc.get_objects())
    return sum(len(function.signatures) for function in functions)


def main():
    logging.basicConfig(level=logging.DEBUG)
    settings = [get_library_settings()]

    import agent.operations.service
    import agent.web.app  # noqa: F401
    from agent.pipeline.analysis.task_runner import run_task
    from agent.pipeline.offline import analyze

    settings.append(get_library_settings())
    run_task("warm_up", None)
    signature_counts = [count_compiled_signatures()]
    findings = analyze([Path("ct")], Path("out"))
    report = {
        "change": findings.nodules[0].change,
        "signature_counts": [*signature_counts, count_compiled_signatures()],
        "settings": [*settings, get_library_settings()],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
