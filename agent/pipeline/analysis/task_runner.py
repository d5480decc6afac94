"""The entry point of a worker, which alone imports the analysis."""

from typing import Any, Literal

from agent.dicom.lenient_parsing import lenient_parsing

TaskName = Literal["warm_up", "prepare", "confirm_chest", "measure", "build_findings", "render"]


def run_task(name: TaskName, *arguments: Any) -> Any:
    """Run the task `name` with `arguments` in this process, and return its result."""
    with lenient_parsing:
        # Imported here, so that the node can submit this function without loading the analysis.
        from agent.pipeline.analysis import tasks

        functions: dict[TaskName, Any] = {
            "warm_up": tasks.warm_up,
            "prepare": tasks.prepare_study,
            "confirm_chest": tasks.confirm_chest,
            "measure": tasks.run_measure_task,
            "build_findings": tasks.run_findings_task,
            "render": tasks.run_render_task,
        }
        return functions[name](*arguments)
