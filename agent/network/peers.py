"""Builds the archive and destination clients from the configuration."""

from agent.config import Config
from agent.network.dicomweb.archive import DicomwebArchive
from agent.network.dicomweb.destination import StowDestination
from agent.network.dimse.query_retrieve_scu import DimseArchive
from agent.network.dimse.storage_scu import DimseDestination
from agent.network.hl7.destination import MllpDestination
from agent.network.interfaces import AcceptCallback, Archive, Destination


def build_archives(config: Config, accept: AcceptCallback) -> list[Archive]:
    """Return a client for each archive. `accept` receives the objects that they retrieve."""
    return [
        DicomwebArchive(config, peer, accept) if peer.url else DimseArchive(config, peer, accept)
        for peer in config.get_peers("archive")
    ]


def build_destinations(config: Config) -> list[Destination]:
    """Return a client for each DICOM destination, followed by one for each HL7 destination."""
    dicom_destinations: list[Destination] = [
        StowDestination(config.node, peer) if peer.url else DimseDestination(config.node, peer)
        for peer in config.get_peers("destination")
    ]
    return [
        *dicom_destinations,
        *(MllpDestination(config.node, peer) for peer in config.hl7.destinations),
    ]
