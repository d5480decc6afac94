"""The measurement stage: from a patient's scans to observations. No later stage reads pixels."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

from cadcore.analysis.association import NoduleTrack, associate_nodules
from cadcore.analysis.nodule_measurement import resample_mask_to_scan
from cadcore.analysis.observations import (
    READER,
    AnnotationSource,
    KnownNodule,
    Observation,
    ObservedNodule,
    ScanSummary,
    get_observations_since_absence,
)
from cadcore.analysis.scan import Scan, match_sharpness
from cadcore.analysis.seed_detection import detect_seeds
from cadcore.anatomy.emphysema import measure_emphysema
from cadcore.anatomy.lobes import add_structure_distances, get_lobe_mask, locate_nodule
from cadcore.errors import InputError
from cadcore.features.context import get_density_features
from cadcore.findings import Emphysema, Location, OperatingPoint, PriorStudy, Technique
from cadcore.guidelines.acquisition_checks import assess_technique, compare_techniques
from cadcore.parallel import map_parallel, run_concurrently
from cadcore.reasons import Reason, make_reason
from cadcore.seeds import (
    AnnotationSeed,
    DecisionSeed,
    DetectorSeed,
    MaskCorrectionSeed,
    MatchCorrectionSeed,
    PointSeed,
    Seed,
    get_seed_event_id,
    get_seed_mask,
)
from cadcore.segmentation.measured_segmentation import MeasuredSegmentation
from cadcore.tracking.repeatability import MIN_CHANGE_FRACTION

_MAX_SIMILAR_BLUR_DIFFERENCE_MM = 0.25


def measure_study(
    current: Scan,
    priors: Sequence[Scan],
    known: Sequence[KnownNodule] = (),
    operating_point: OperatingPoint | None = None,
) -> tuple[ScanSummary, list[ObservedNodule]]:
    """Measure the nodules at the seeds of all scans, on each scan.

    `priors` are dated, earlier than `current`, and oldest first. `known` are the patient's nodules
    that already have a number. With an `operating_point`, the detector adds seeds to `current`.
    """
    match_sharpness([current, *priors])
    model_identities = dict(current.models.identity)
    is_diffuse = False
    if operating_point:
        # The detector cannot run on a scan that was purged before it was searched.
        with contextlib.suppress(InputError):
            is_diffuse = _add_detector_seeds(current, priors, operating_point)
            model_identities["finder"] = current.models.detector.identity
    association, emphysema = run_concurrently(
        lambda: associate_nodules(current, priors, known),
        lambda: _measure_emphysema_cached(current),
    )
    tracks, unprocessed = association
    tracks = [track for track in tracks if _should_report(track, current, priors)]
    tracks.sort(key=lambda track: _get_numbering_priority(track, current, priors))
    observations = map_parallel(
        lambda track: tuple(_iter_observations(track, current, priors)), tracks
    )
    identities = _assign_tracking_uids(tracks, observations, known, [*priors, current])
    summary = ScanSummary(
        study_uid=current.study_uid,
        acquired=current.acquired,
        priors=tuple(
            PriorStudy(
                study_uid=prior.study_uid,
                acquired=prior.acquired,
                differs_in=_find_technique_differences(prior, current),
            )
            for prior in priors
        ),
        unanalysed=tuple(unprocessed),
        lungs=current.anatomy.measure_density(),
        lungs_covered=current.anatomy.is_covered,
        missing_lung=current.anatomy.coverage_gaps,
        emphysema=emphysema,
        technique=_get_technique(current),
        models=model_identities,
        notes=(make_reason("too_many_opacities"),) if is_diffuse else (),
    )
    return summary, [
        ObservedNodule(tracking_uids=tracking_uids, observations=track_observations)
        for tracking_uids, track_observations in zip(identities, observations, strict=True)
    ]


def _add_detector_seeds(
    current: Scan, priors: Sequence[Scan], operating_point: OperatingPoint
) -> bool:
    """Add the detections to the seeds of `current`. Return whether there were too many to list."""
    # Most scans have a detection to match in the priors, so registration runs concurrently.
    detection_result, _ = run_concurrently(
        partial(detect_seeds, current, operating_point, priors[-1] if priors else None),
        lambda: [current.align_with(prior) for prior in priors],
    )
    seeds, is_diffuse = detection_result
    current.seeds = [*current.seeds, *seeds]
    return is_diffuse


def _get_technique(scan: Scan) -> Technique | None:
    return assess_technique(scan.acquisition, scan.anatomy) if scan.acquisition else None


def _measure_emphysema_cached(scan: Scan) -> Emphysema | None:
    if (technique := _get_technique(scan)) is None:
        return None
    compute = partial(measure_emphysema, scan.anatomy, technique)
    return scan.cache.get_or_compute(Emphysema, compute, scan.fingerprint)


def _find_technique_differences(prior: Scan, current: Scan) -> tuple[Reason, ...]:
    prior_technique, current_technique = _get_technique(prior), _get_technique(current)
    if not (prior_technique and current_technique):
        return ()
    has_different_blur = abs(prior.blur_mm - current.blur_mm) > _MAX_SIMILAR_BLUR_DIFFERENCE_MM
    return compare_techniques(prior_technique, current_technique, has_different_blur)


def _get_numbering_priority(track: NoduleTrack, current: Scan, priors: Sequence[Scan]) -> int:
    """Return 0 for an annotated nodule, 1 for a new or larger detection, and 2 for any other."""
    if not track.seeds or any(seed.source != "finder" for _, seed in track.seeds):
        return 0
    prior_match = track.matches.get(priors[-1]) if priors else None
    if prior_match is None:
        return 2
    nodule, prior_nodule = track.get_segmentation(current), prior_match.segmentation
    has_grown = (
        nodule
        and prior_nodule
        and nodule.measurement.volume_mm3
        > (1 + MIN_CHANGE_FRACTION) * prior_nodule.measurement.volume_mm3
    )
    return 1 if has_grown or prior_match.presence == "absent" else 2


def _should_report(track: NoduleTrack, current: Scan, priors: Sequence[Scan]) -> bool:
    """Report a resolved nodule only once: on the scan after the last one that showed it."""
    if track.matches[current].presence != "absent":
        return True
    for index, prior in reversed(list(enumerate(priors))):
        if nodule := track.get_segmentation(prior):
            return not any(
                later.match_from_prior(nodule, prior).presence == "absent"
                for later in priors[index + 1 :]
            )
    return False


def _iter_observations(
    track: NoduleTrack, current: Scan, priors: Sequence[Scan]
) -> Iterator[Observation]:
    """Yield the automatic observations, oldest first, and then those of readers' masks."""
    location = _locate_track(track, current)
    for scan in (*priors, current):
        if match := track.matches.get(scan):
            yield Observation(
                study_uid=scan.study_uid,
                made_by=scan.models.identity["outline"],
                presence=match.presence,
                position_mm=match.position,
                match_confidence=round(match.confidence, 2),
                reason=match.reason,
                segmentation=match.segmentation,
                annotations=tuple(filter(None, map(_to_annotation_source, track.get_seeds(scan)))),
                location=location if scan is current else None,
                lung_features=_compute_lung_features(scan, location) if match.segmentation else {},
            )
    for scan in (*priors, current):
        if observation := _measure_reader_mask(track, scan):
            yield observation


def _to_annotation_source(seed: Seed) -> AnnotationSource | None:
    """Return what is stored of `seed`. A decision is an event of its own, and gives None."""
    match seed:
        case PointSeed():
            return AnnotationSource(source="reader", event_id=seed.event_id, force=seed.force)
        case AnnotationSeed():
            return AnnotationSource(
                source="finder" if seed.product else "reader",
                product=seed.product,
                reader_values=seed.reader_values,
            )
        case DetectorSeed():
            return AnnotationSource(source="finder")
        case MaskCorrectionSeed():
            return AnnotationSource(
                source="reader", event_id=seed.event_id, is_separate=seed.is_separate
            )
        case MatchCorrectionSeed():
            return AnnotationSource(source="reader", event_id=seed.event_id)
        case DecisionSeed():
            return None


def _measure_reader_mask(track: NoduleTrack, scan: Scan) -> Observation | None:
    """Measure the latest mask that a reader drew on `scan`."""
    masks_by_event_id = {
        get_seed_event_id(seed) or 0: mask
        for seed in track.get_seeds(scan)
        if (mask := get_seed_mask(seed)) and seed.source != "finder"
    }
    match = track.matches.get(scan)
    if not (masks_by_event_id and match and (volume := scan.get_volume_at(match.position))):
        return None
    latest_mask = resample_mask_to_scan(masks_by_event_id[max(masks_by_event_id)], volume)
    size = scan.settings.measure(volume, latest_mask)
    return Observation(
        study_uid=scan.study_uid,
        made_by=READER,
        presence="present",
        position_mm=size.position_mm,
        segmentation=MeasuredSegmentation(mask=latest_mask, measurement=size, confidence=1),
    )


def _locate_track(track: NoduleTrack, current: Scan) -> Location:
    """Locate the nodule. An annotation's label, or else a supplied lobe mask, sets the lobe."""
    position = track.matches[current].position
    masked_lobes = [
        lobe
        for lobe, mask in current.lobes.items()
        if mask.grid.contains(position) and mask.crop_around(position, 4).voxels.any()
    ]
    labelled_lobes = [
        seed.lobe for _, seed in track.seeds if isinstance(seed, AnnotationSeed) and seed.lobe
    ]
    lobes = labelled_lobes or (masked_lobes if len(masked_lobes) == 1 else [])
    location = locate_nodule(current.anatomy, position, lobes[0] if lobes else None)
    if (nodule := track.get_segmentation(current)) is None:
        return location
    return current.cache.get_or_compute(
        Location,
        lambda: add_structure_distances(
            location, current.anatomy, current.get_volume_at(position), nodule.mask
        ),
        current.fingerprint,
        position,
        location,
        nodule.model_dump_json(include={"mask"}),
    )


def _compute_lung_features(scan: Scan, location: Location) -> dict[str, float]:
    if not scan.models.risk.uses_lung_features:
        return {}
    features = get_density_features("lungs", scan.anatomy.measure_density())
    if location.lobe:
        lobe_mask = get_lobe_mask(scan.anatomy, location.lobe, scan.lobes)
        features |= get_density_features("lobe", scan.anatomy.measure_density(lobe_mask))
    return features


def _assign_tracking_uids(
    tracks: Sequence[NoduleTrack],
    observations: Sequence[Sequence[Observation]],
    known: Sequence[KnownNodule],
    scans: Sequence[Scan],
) -> list[tuple[str, ...]]:
    """Return each track's Tracking UIDs among `known`, the primary one first. None is shared.

    A study keeps the number that it has given a nodule, whatever is matched to it later.
    """
    candidates = []
    for track_index, track in enumerate(tracks):
        present_study_uids = {
            observation.study_uid
            for observation in get_observations_since_absence(observations[track_index])
        }
        for nodule in known:
            scan_indices = [
                scan_index
                for scan_index, scan in enumerate(scans)
                if scan.study_uid in present_study_uids and scan.study_uid in nodule.positions
                if track.contains(scan, nodule.positions[scan.study_uid])
            ]
            is_corrected = track.is_corrected_as(nodule.tracking_uid)
            if scan_indices or is_corrected:
                sort_key = (
                    scans[-1].study_uid not in nodule.reported_in,
                    -max(scan_indices, default=-1),
                    not is_corrected,
                    nodule.number,
                )
                candidates.append((sort_key, track_index, nodule.tracking_uid))
    identities: list[list[str]] = [[] for _ in tracks]
    assigned_uids = set()
    # Each track gets a primary UID before any gets a second one.
    for allows_second_uid in (False, True):
        for _, track_index, tracking_uid in sorted(candidates):
            is_eligible = allows_second_uid or not identities[track_index]
            if is_eligible and tracking_uid not in assigned_uids:
                identities[track_index].append(tracking_uid)
                assigned_uids.add(tracking_uid)
    return list(map(tuple, identities))
