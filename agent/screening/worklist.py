"""The coordinators' list of patients, most urgent first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, and_, false, func, select, true
from sqlalchemy.orm import Session, joinedload

from agent.db.models import Patient, ReviewItem, Study
from agent.dicom.patient_identity import split_search_terms
from agent.screening.statistics import Period, select_listed_patients
from cadcore.guidelines.follow_up import Urgency

PAGE_SIZE = 50
# Each view's name and the urgencies that it shows. None is a patient with nothing due.
VIEWS: dict[str, tuple[str, Sequence[int | None]]] = {
    "open": ("To do", range(Urgency.REFERRED)),
    "work-up": ("Work-up", (Urgency.WORK_UP_OVERDUE, Urgency.WORK_UP)),
    "overdue": ("Overdue", (Urgency.OVERDUE,)),
    "soon": ("Due soon", (Urgency.DUE_SOON,)),
    "flags": ("Awaiting flags", (Urgency.AWAITING_FLAGS,)),
    "failed": ("Failed", (Urgency.FAILED,)),
    "referred": ("Referred", (Urgency.REFERRED,)),
    "later": ("Not yet due", (Urgency.LATER,)),
    "left": ("Exited", (None,)),
    "all": ("All", (*Urgency, None)),
}
SORTS: dict[str, tuple[str, Sequence[Any]]] = {
    "urgency": ("Most urgent first", (Patient.urgency.nulls_last(), Patient.due.nulls_first())),
    "due": ("By due date", (Patient.due.nulls_last(),)),
    "name": ("By name", (Patient.search_key,)),
    "contact": ("Longest without contact", (Patient.last_contact.nulls_first(), Patient.due)),
    "attempts": ("Most attempts first", (Patient.contact_attempts.desc(), Patient.due)),
}


@dataclass(frozen=True)
class WorklistFilter:
    """The view, filters and sort order of a worklist query."""

    view: str = "open"
    search: str = ""
    category: str = ""
    referrer: str = ""
    eligibility: str = ""
    sort: str = "urgency"
    # Restricts it to the patients of a statistic: the list's name, the period and its argument.
    statistic: tuple[str, Period, str] | None = None

    @property
    def base_condition(self) -> ColumnElement[bool]:
        """The condition of the search and the filters, regardless of the view."""
        required_values = {
            "category": self.category,
            "referrer": self.referrer,
            "eligibility": self.eligibility,
        }
        conditions = [
            getattr(Patient, name) == value for name, value in required_values.items() if value
        ]
        if self.search.strip():
            conditions.append(_make_search_condition(self.search.strip()))
        if self.statistic:
            conditions.append(Patient.id.in_(select_listed_patients(*self.statistic)))
        return and_(true(), *conditions)

    @property
    def view_condition(self) -> ColumnElement[bool]:
        """The condition of the search, the filters and the view."""
        if self.view == "left":
            return self.base_condition & Patient.urgency.is_(None) & Patient.exit.is_not(None)
        in_view = true() if self.view == "all" else Patient.urgency.in_(VIEWS[self.view][1])
        return self.base_condition & in_view

    @property
    def sort_columns(self) -> Sequence[Any]:
        """The ORDER BY terms, with the patient's ID as the tie-breaker."""
        return *SORTS[self.sort][1], Patient.id


@dataclass(frozen=True)
class WorklistPage:
    """One page of patients, the size of its view, and the size of every view by name."""

    patients: Sequence[Patient]
    total: int
    counts: dict[str, int]


def load_worklist(session: Session, worklist_filter: WorklistFilter, page: int = 1) -> WorklistPage:
    """Return the page number `page`, from 1, of the patients that `worklist_filter` selects."""
    count_query = select(Patient.urgency, func.count(), func.count(Patient.exit)).where(
        worklist_filter.base_condition
    )
    rows = session.execute(count_query.group_by(Patient.urgency)).all()
    counts = {
        name: sum(
            exited if name == "left" else count
            for urgency, count, exited in rows
            if urgency in urgencies
        )
        for name, (_, urgencies) in VIEWS.items()
    }
    # Complete rows are loaded only for the page, after the sort.
    ordered = (
        select(Patient.id)
        .where(worklist_filter.view_condition)
        .order_by(*worklist_filter.sort_columns)
    )
    patient_ids = session.scalars(ordered.limit(PAGE_SIZE).offset((page - 1) * PAGE_SIZE)).all()
    patients = (
        select(Patient).where(Patient.id.in_(patient_ids)).order_by(*worklist_filter.sort_columns)
    )
    return WorklistPage(session.scalars(patients).all(), counts[worklist_filter.view], counts)


def list_referrers(session: Session) -> Sequence[str | None]:
    """Return the distinct referrers in alphabetical order."""
    query = select(Patient.referrer).where(Patient.referrer.is_not(None)).distinct()
    return session.scalars(query.order_by(Patient.referrer)).all()


def load_review_items(session: Session, page: int = 1) -> tuple[int, Sequence[ReviewItem]]:
    """Return the number of review items, and the page number `page` of them, oldest first."""
    query = select(ReviewItem).options(joinedload(ReviewItem.study)).order_by(ReviewItem.id)
    rows = session.scalars(query.limit(PAGE_SIZE).offset((page - 1) * PAGE_SIZE)).all()
    return session.scalar(select(func.count(ReviewItem.id))) or 0, rows


def _make_search_condition(search: str) -> ColumnElement[bool]:
    parts = [Patient.search_key.contains(word) for word in split_search_terms(search)[:5]]
    by_accession = Patient.id.in_(select(Study.patient_id).filter_by(accession=search))
    return (and_(*parts) if parts else false()) | by_accession
