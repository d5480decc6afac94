"""The stored state of each peer."""

from sqlalchemy.orm import Session

from agent.db.models import PeerState


def get_peer_state(session: Session, ae_title: str) -> PeerState:
    """Return the state of the peer `ae_title`, creating its row if needed."""
    if (state := session.get(PeerState, ae_title)) is None:
        session.add(state := PeerState(ae_title=ae_title))
        session.flush()
    return state
