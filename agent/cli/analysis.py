"""`perinode analyze`: one patient's files, with no node."""

import math
from pathlib import Path
from typing import Annotated

import typer

from agent.cli.common import ModelOption, OutputDirectoryOption, print_findings
from cadcore.errors import InputError

app = typer.Typer()


def _parse_point(text: str) -> tuple[float, float, float]:
    try:
        x, y, z = map(float, text.strip("()[] ").split(","))
    except ValueError:
        x = y = z = math.nan
    if not math.isfinite(x + y + z):
        raise InputError(f"--at takes X,Y,Z in patient (LPS) millimetres, not {text!r}")
    return x, y, z


@app.command("analyze")
def analyze_files(
    paths: Annotated[list[Path], typer.Argument(help="One patient's DICOM files and directories.")],
    output_directory: OutputDirectoryOption,
    point_texts: Annotated[
        list[str] | None, typer.Option("--at", help="A seed point at X,Y,Z in patient (LPS) mm.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--insist", help="Measure each --at even if it seems to be no nodule.")
    ] = False,
    model_directory: ModelOption = None,
    run_detector: Annotated[
        bool,
        typer.Option(
            "--finder/--no-finder", help="Also run the detector, for nodules with no annotation."
        ),
    ] = True,
    operating_point: Annotated[
        str, typer.Option(help="The detector's: sensitive, balanced or specific.")
    ] = "balanced",
    incidental: Annotated[
        bool, typer.Option("--incidental", help="Not screening: Fleischner, not Lung-RADS.")
    ] = False,
    guideline: Annotated[
        str | None, typer.Option(help="lung_rads or bts; with --incidental, fleischner or bts.")
    ] = None,
    all_outputs: Annotated[
        bool, typer.Option("--all-outputs", help="Also GSPS, CAD SR and all captures.")
    ] = False,
) -> None:
    """Analyse one patient's CTs and annotations, and write what the node would send."""
    points = [_parse_point(text) for text in point_texts or ()]

    from agent.config import DEFAULT_OUTPUTS
    from agent.pipeline import offline
    from cadcore.findings import Purpose

    outputs = (*DEFAULT_OUTPUTS, *(("gsps", "cad_sr", "all_captures") if all_outputs else ()))
    purpose: Purpose = "incidental" if incidental else "screening"
    findings = offline.analyze(
        paths,
        output_directory,
        points,
        model_directory,
        run_detector,
        outputs,
        purpose,
        force,
        guideline,
        operating_point=operating_point,
    )
    if findings.refusal:
        raise InputError(findings.refusal)
    print_findings(findings)
    reason_codes = {annotation.reason.code for annotation in findings.unanalysed}
    if reason_codes == {"outside_scan"} and not any(
        nodule.source == "reader" for nodule in findings.nodules
    ):
        raise InputError(
            "every seed point is outside the scan; positions are patient (LPS) millimetres"
        )
