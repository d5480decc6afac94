"""Data association: groups the seeds on a patient's scans into one track for each nodule."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from cadcore.analysis.comparison import MatchResult
from cadcore.analysis.nodule_measurement import make_no_nodule_error
from cadcore.analysis.observations import KnownNodule
from cadcore.analysis.scan import Scan
from cadcore.anatomy.structures import classify_structure
from cadcore.detection.postprocessing import LARGE_DIAMETER_MM
from cadcore.errors import InputError
from cadcore.findings import MAX_NODULE_SIZE_MM, SAME_SEED_DISTANCE_MM, UnprocessedAnnotation
from cadcore.imaging.geometry import Point
from cadcore.parallel import map_parallel
from cadcore.reasons import NotAnalysedError, get_error_reason, make_reason
from cadcore.seeds import (
    AnnotationSeed,
    DecisionSeed,
    MaskCorrectionSeed,
    MatchCorrectionSeed,
    Seed,
    get_seed_event_id,
    get_seed_mask,
    is_forced,
    is_third_party_detection,
)
from cadcore.segmentation.measured_segmentation import MeasuredSegmentation, is_same_nodule
from cadcore.tracking.repeatability import MIN_CHANGE_FRACTION

_MAX_LUNG_DISTANCE_MM = 12.0
_MAX_MASK_DISTANCE_MM = 1.5


@dataclass(eq=False)
class NoduleTrack:
    """One nodule across a patient's scans: its match on each, and the seeds that led to it."""

    matches: dict[Scan, MatchResult] = field(default_factory=dict)
    # The newest scan's seeds come first.
    seeds: list[tuple[Scan, Seed]] = field(default_factory=list)

    def get_segmentation(self, scan: Scan) -> MeasuredSegmentation | None:
        """Return the nodule's segmentation on `scan`, or None if it has none there."""
        return self.matches[scan].segmentation if scan in self.matches else None

    def get_seeds(self, scan: Scan) -> list[Seed]:
        """Return the nodule's seeds on `scan`."""
        return [seed for seed_scan, seed in self.seeds if seed_scan is scan]

    def contains(self, scan: Scan, position: Point) -> bool:
        """Return whether `position` is in or adjacent to the nodule's mask on `scan`."""
        segmentation = self.get_segmentation(scan)
        return (
            segmentation is not None
            and segmentation.mask.compute_distance(position) <= _MAX_MASK_DISTANCE_MM
        )

    def is_corrected_as(self, tracking_uid: str) -> bool:
        """Return whether a match correction identifies this track as `tracking_uid`."""
        return any(
            isinstance(seed, MatchCorrectionSeed) and seed.tracking_uid == tracking_uid
            for _, seed in self.seeds
        )


def associate_nodules(
    current: Scan, priors: Sequence[Scan], known: Sequence[KnownNodule] = ()
) -> tuple[list[NoduleTrack], list[UnprocessedAnnotation]]:
    """Return the tracks, and the annotations that gave no nodule. `priors` are oldest first."""
    tracks: list[NoduleTrack] = []
    unprocessed = _add_scan_seeds(tracks, current, current)
    if tracks:
        map_parallel(partial(_match_in_prior, tracks, current), priors)
    for prior in reversed(priors):
        unprocessed += _add_scan_seeds(tracks, prior, current)
    for track in tracks:
        _complete_track(track, tracks, current, priors)
    # Decisions come last, so that one on an annotated nodule does not change how it is measured.
    for scan in (current, *reversed(priors)):
        track_count = len(tracks)
        unprocessed += _add_decided_nodules(tracks, scan, known, current)
        for track in tracks[track_count:]:
            _complete_track(track, tracks, current, priors)
    return tracks, unprocessed


def _add_scan_seeds(
    tracks: list[NoduleTrack], scan: Scan, current: Scan
) -> list[UnprocessedAnnotation]:
    """Add the seeds of `scan` to `tracks`, and return the failures that must be reported."""
    seeds = _sort_seeds(scan, current)
    failures = []
    for index, (seed, result) in enumerate(zip(seeds, scan.measure_seeds(seeds), strict=True)):
        try:
            if isinstance(result, InputError):
                raise result
            _add_seed(tracks, scan, seed, result, current)
        except InputError as error:
            is_reported = seed.source == "reader" or (
                is_third_party_detection(seed) and scan is current
            )
            if is_reported and not _is_forced_later(seed, seeds[index + 1 :]):
                failures.append((seed, error))
    unprocessed = []
    for seed, cause in failures:
        # A click on a mass at the chest wall may give no mask, where the detector has one.
        has_objection = isinstance(seed, AnnotationSeed) and seed.objection is not None
        if not has_objection and (track := _find_detected_track(tracks, scan, seed.position)):
            track.seeds.append((scan, seed))
        else:
            unprocessed.append(_make_unprocessed_annotation(scan, seed, cause, current))
    return unprocessed


def _sort_seeds(scan: Scan, current: Scan) -> list[Seed]:
    """Put a radiologist's splits, merges and matches first, so that other seeds join them."""

    def get_sort_key(seed: Seed) -> tuple[int, bool]:
        event_id = (get_seed_event_id(seed) or 0) if _is_separate(seed) else 0
        return -event_id, scan is current or not isinstance(seed, MatchCorrectionSeed)

    return sorted((seed for seed in scan.seeds if not _is_absence(seed)), key=get_sort_key)


def _is_separate(seed: Seed) -> bool:
    return isinstance(seed, MaskCorrectionSeed) and seed.is_separate


def _is_absence(seed: Seed) -> bool:
    return isinstance(seed, MatchCorrectionSeed) and seed.absent


def _is_forced_later(seed: Seed, later_seeds: Sequence[Seed]) -> bool:
    return any(
        is_forced(later)
        and np.linalg.norm(np.subtract(later.position, seed.position)) <= SAME_SEED_DISTANCE_MM
        for later in later_seeds
    )


def _add_decided_nodules(
    tracks: list[NoduleTrack], scan: Scan, known: Sequence[KnownNodule], current: Scan
) -> list[UnprocessedAnnotation]:
    """Track each accepted or rejected detection from its position, since it has no annotation."""
    unprocessed = []
    for nodule in known:
        if scan.study_uid not in nodule.decided_in:
            continue
        position = nodule.positions.get(scan.study_uid)
        if position and not any(track.contains(scan, position) for track in tracks):
            seed = DecisionSeed(position=position)
            try:
                _add_seed(tracks, scan, seed, scan.measure_seed(seed), current)
            except InputError as error:
                if nodule.accepted:
                    unprocessed.append(_make_unprocessed_annotation(scan, seed, error, current))
    return unprocessed


def _make_unprocessed_annotation(
    scan: Scan, seed: Seed, error: InputError, current: Scan
) -> UnprocessedAnnotation:
    reason = cause = get_error_reason(error)
    if scan is not current:
        day = scan.acquired.date().isoformat() if scan.acquired else None
        reason = make_reason("marked_on_prior", day=day, cause=cause)
    return UnprocessedAnnotation.model_validate(
        {
            "reason": reason,
            "position_mm": seed.position if scan is current else None,
            "seems_to_be": cause.values.get("structure"),
            "marked_on": scan.study_uid,
            "marked_at_mm": seed.position,
            "event_id": get_seed_event_id(seed),
        }
    )


def _add_seed(
    tracks: list[NoduleTrack],
    scan: Scan,
    seed: Seed,
    segmentation: MeasuredSegmentation,
    current: Scan,
) -> None:
    """Add `seed`, which gave `segmentation` on `scan`, to its track. Create one if necessary."""
    _validate_segmentation(scan, seed, segmentation)
    corrected_track = _find_corrected_track(tracks, seed)
    track = corrected_track or _find_track(tracks, scan, segmentation)
    if track and (part := _find_clicked_part_of_mass(track, scan, seed, segmentation)):
        if part.measurement.mean_diameter_mm < LARGE_DIAMETER_MM:
            # The reader may mean a nodule within a larger opacity, so both are reported.
            track = None
        else:
            del track.matches[scan]
    if track is None and scan is not current:
        track = _get_or_create_prior_track(tracks, scan, segmentation, current)
    elif track is None:
        tracks.append(track := NoduleTrack())
    if corrected_track or track.get_segmentation(scan) is None or not track.get_seeds(scan):
        # The centroid of two merged parts may lie in neither.
        position = seed.position if _is_separate(seed) else segmentation.measurement.position_mm
        track.matches[scan] = MatchResult(
            presence="present", position=position, confidence=1, segmentation=segmentation
        )
    if scan is not current:
        _replace_partial_detection(track, scan, segmentation, current)
        if corrected_track:
            # Matches are one to one, and a radiologist's overrides any other.
            other_tracks = [other for other in tracks if other is not track]
            while conflicting := _find_track(other_tracks, scan, segmentation):
                conflicting.matches[scan] = _mark_match_conflict(conflicting.matches[scan])
        if not isinstance(seed, MatchCorrectionSeed) and any(
            isinstance(existing, MatchCorrectionSeed) for existing in track.get_seeds(scan)
        ):
            _add_displaced_track(tracks, scan, seed, segmentation, current)
    track.seeds.append((scan, seed))


def _validate_segmentation(scan: Scan, seed: Seed, segmentation: MeasuredSegmentation) -> None:
    """Raise `NotAnalysedError` if `segmentation` is far from the lungs or too large."""
    size = segmentation.measurement
    max_distance_mm = _MAX_LUNG_DISTANCE_MM + size.long_axis_mm / 2
    if scan.anatomy.compute_distance(size.position_mm) > max_distance_mm and not is_forced(seed):
        volume = scan.get_volume_at(seed.position)
        if volume and get_seed_mask(seed) is None:
            raise make_no_nodule_error(classify_structure(volume, scan.anatomy, seed.position))
        raise NotAnalysedError(make_reason("not_in_lung"))
    if size.long_axis_mm > MAX_NODULE_SIZE_MM:
        raise NotAnalysedError(make_reason("too_large", mm=MAX_NODULE_SIZE_MM))


def _get_or_create_prior_track(
    tracks: list[NoduleTrack], prior: Scan, segmentation: MeasuredSegmentation, current: Scan
) -> NoduleTrack:
    """Return the track of whatever matches `segmentation` of `prior` on `current`."""
    match = current.match_from_prior(segmentation, prior)
    if track := _find_track(tracks, current, match.segmentation):
        if track.get_segmentation(prior) is None:
            return track
        # Two prior nodules match one current nodule, and only one of them can be it.
        match = _mark_match_conflict(match)
    tracks.append(track := NoduleTrack({current: match}))
    return track


def _replace_partial_detection(
    track: NoduleTrack, prior: Scan, prior_nodule: MeasuredSegmentation, current: Scan
) -> None:
    """Use the match from `prior` if the detector has segmented only part of the nodule."""
    detected, seeds = track.get_segmentation(current), track.get_seeds(current)
    if not (detected and seeds) or any(seed.source != "finder" for seed in seeds):
        return
    volume_mm3 = detected.measurement.volume_mm3
    min_volume_mm3 = (1 - MIN_CHANGE_FRACTION) * prior_nodule.measurement.volume_mm3
    if detected.reliable and volume_mm3 >= min_volume_mm3:
        return
    match = current.match_from_prior(prior_nodule, prior)
    if (
        match.segmentation
        and is_same_nodule(match.segmentation.mask, detected.mask)
        and match.segmentation.measurement.volume_mm3 > volume_mm3
        and (match.segmentation.reliable or not detected.reliable)
    ):
        track.matches[current] = match


def _find_clicked_part_of_mass(
    track: NoduleTrack, scan: Scan, seed: Seed, mass: MeasuredSegmentation
) -> MeasuredSegmentation | None:
    """Return the segmentation of `track` if a click gave under half of the detected `mass`."""
    is_detected_mass = seed.source == "finder" and get_seed_mask(seed) is not None
    if not is_detected_mass or any(get_seed_mask(existing) for _, existing in track.seeds):
        return None
    part = track.get_segmentation(scan)
    return part if part and 2 * part.measurement.volume_mm3 < mass.measurement.volume_mm3 else None


def _add_displaced_track(
    tracks: list[NoduleTrack],
    prior: Scan,
    seed: Seed,
    segmentation: MeasuredSegmentation,
    current: Scan,
) -> None:
    """Keep tracking the automatic match of `seed`, which a correction gave to another nodule."""
    match = current.match_from_prior(segmentation, prior)
    if match.segmentation and not _find_track(tracks, current, match.segmentation):
        prior_match = MatchResult(
            presence="present", position=segmentation.measurement.position_mm, confidence=1
        )
        matches = {current: match, prior: _mark_match_conflict(prior_match)}
        tracks.append(NoduleTrack(matches, [(prior, seed)]))


def _mark_match_conflict(match: MatchResult) -> MatchResult:
    return match.replace(presence="unknown", segmentation=None, reason=make_reason("better_match"))


def _reject_duplicate_match(
    match: MatchResult, tracks: Sequence[NoduleTrack], prior: Scan
) -> MatchResult:
    return _mark_match_conflict(match) if _find_track(tracks, prior, match.segmentation) else match


def _match_in_prior(tracks: Sequence[NoduleTrack], current: Scan, prior: Scan) -> None:
    """Match each track in `prior`, one to one. The closest volume wins a conflict."""
    current.align_with(prior)
    present = [(track, nodule) for track in tracks if (nodule := track.get_segmentation(current))]
    results = map_parallel(lambda pair: (*pair, current.match_in_prior(prior, pair[1])), present)

    def compute_cost(result: tuple[NoduleTrack, MeasuredSegmentation, MatchResult]) -> float:
        _, nodule, match = result
        prior_size = (match.segmentation or nodule).measurement
        return float(abs(np.log(nodule.measurement.volume_mm3 / prior_size.volume_mm3)))

    for track, _, match in sorted(results, key=compute_cost):
        track.matches[prior] = _reject_duplicate_match(match, tracks, prior)


def _complete_track(
    track: NoduleTrack, tracks: Sequence[NoduleTrack], current: Scan, priors: Sequence[Scan]
) -> None:
    """Match `track` in the remaining priors, and apply the corrections that declare it absent."""
    nodule = track.get_segmentation(current)
    for scan in (current, *priors):
        if scan not in track.matches and nodule is not None:
            match = current.match_in_prior(scan, nodule)
            track.matches[scan] = _reject_duplicate_match(match, tracks, scan)
        for seed in scan.seeds:
            if _is_absence(seed) and _find_corrected_track([track], seed):
                track.matches[scan] = MatchResult(
                    presence="absent", position=seed.position, confidence=1
                )


def _find_track(
    tracks: Sequence[NoduleTrack], scan: Scan, segmentation: MeasuredSegmentation | None
) -> NoduleTrack | None:
    """Return the first track whose mask on `scan` is the same nodule as `segmentation`."""
    if segmentation is None:
        return None
    for track in tracks:
        existing = track.get_segmentation(scan)
        if existing and is_same_nodule(existing.mask, segmentation.mask):
            return track
    return None


def _find_corrected_track(tracks: Sequence[NoduleTrack], seed: Seed) -> NoduleTrack | None:
    """Return the track that already has a match correction for the same nodule as `seed`."""
    if not isinstance(seed, MatchCorrectionSeed):
        return None
    return next((track for track in tracks if track.is_corrected_as(seed.tracking_uid)), None)


def _find_detected_track(
    tracks: Sequence[NoduleTrack], scan: Scan, position: Point
) -> NoduleTrack | None:
    """Return the first track that has a detector's seed and contains `position` on `scan`."""
    for track in tracks:
        is_detected = any(seed.source == "finder" for _, seed in track.seeds)
        if is_detected and track.contains(scan, position):
            return track
    return None
