"""The reading queue: studies with a review item for a radiologist, highest risk first."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import case, func, select
from sqlalchemy.orm import Session, joinedload

from agent.db.batch_queries import query_grouped_by
from agent.db.models import ReviewItem, Study
from agent.screening.follow_up.nodule_summary import (
    HIGH_RISK_SCORE,
    LOW_RISK_SCORE,
    MEDIUM_RISK_SCORE,
)
from cadcore.guidelines.follow_up import ReviewReason

PAGE_SIZE = 50
# The review reasons that queue a study. Some imply a risk that no nodule's score shows.
_MIN_RISK_SCORES: dict[ReviewReason, float] = {
    "contradicted": HIGH_RISK_SCORE,
    "raised": HIGH_RISK_SCORE,
    "unanalysed": MEDIUM_RISK_SCORE,
    "uncertain_growth": MEDIUM_RISK_SCORE,
    "unmatched": LOW_RISK_SCORE,
    "doubtful_prior": LOW_RISK_SCORE,
    "doubtful_date": LOW_RISK_SCORE,
    "unconfirmed": 0.0,
    "finds": 0.0,
    "held": 0.0,
}


class ReadingQueueItem(NamedTuple):
    """A queued study and its review items."""

    study: Study
    review_items: Sequence[ReviewItem]


def load_reading_queue(session: Session, page: int = 1) -> tuple[int, list[ReadingQueueItem]]:
    """Return the number of queued studies, and the items of the 1-based `page`."""
    needs_radiologist = ReviewItem.kind.in_(_MIN_RISK_SCORES)
    kind_score = case(_MIN_RISK_SCORES, value=ReviewItem.kind)
    # A study whose score could not be derived is not known to be of low risk.
    study_score = func.coalesce(Study.risk_score, HIGH_RISK_SCORE)
    id_query = select(ReviewItem.study_id).join(ReviewItem.study).where(needs_radiologist)
    id_query = id_query.group_by(ReviewItem.study_id).order_by(
        func.max(case((kind_score > study_score, kind_score), else_=study_score)).desc(),
        func.max(func.coalesce(Study.max_probability, study_score)).desc(),
        func.min(ReviewItem.since),
        ReviewItem.study_id,
    )
    study_ids = session.scalars(id_query.limit(PAGE_SIZE).offset((page - 1) * PAGE_SIZE)).all()
    studies = query_grouped_by(
        session, select(Study).options(joinedload(Study.patient)), Study.id, study_ids
    )
    review_items = query_grouped_by(
        session, select(ReviewItem).where(needs_radiologist), ReviewItem.study_id, study_ids
    )
    total = (
        session.scalar(select(func.count(ReviewItem.study_id.distinct())).where(needs_radiologist))
        or 0
    )
    return total, [
        ReadingQueueItem(studies[study_id][0], review_items[study_id]) for study_id in study_ids
    ]
