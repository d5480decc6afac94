"""The configuration file, as one pydantic model for each TOML table.

Where a field has an alias, the alias is the only key that a file may use, and error messages quote it.
"""

import difflib
import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Collection
from datetime import date, datetime, time
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    SecretStr,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from agent.runtime import clock
from cadcore.errors import InputError
from cadcore.findings import OperatingPoint

DATABASE_URL_VARIABLE = "PERINODE_DATABASE_URL"
ERASURE_KEY_FILE_NAME = "erasure.key"


def _resolve_config_path(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or Path.cwd()) / path.expanduser()).resolve()


def _normalize_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _normalize_identifier(value: Any) -> Any:
    return re.sub("[- ]", "_", _normalize_case(value)) if isinstance(value, str) else value


_CaseInsensitive = BeforeValidator(_normalize_case)
_SeparatorInsensitive = BeforeValidator(_normalize_identifier)
DicomOutput = Literal[
    "sr", "seg", "summary", "captures", "all_captures", "gsps", "cad_sr", "pdf", "rejection_note"
]
Output = Literal[DicomOutput, "oru"]
PeerRole = Literal["sender", "archive", "destination"]
ConfigPath = Annotated[Path, AfterValidator(_resolve_config_path)]
AeTitle = Annotated[
    str, StringConstraints(strip_whitespace=True, pattern=r"^[\x20-\x5b\x5d-\x7e]{1,16}$")
]
Port = Annotated[int, Field(ge=1, le=65535)]
Seconds = Annotated[float, Field(gt=0)]

SCREENING_PATTERN = re.compile("screen|ldct|low.?dose")
DEFAULT_OUTPUTS: tuple[DicomOutput, ...] = ("sr", "seg", "summary", "captures")


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address."""
    return host in ("localhost", "::1") or bool(re.fullmatch(r"127(\.\d+){3}", host))


def is_output_requested(name: str, outputs: Collection[Output]) -> bool:
    """Return whether a destination with `outputs` receives the result object called `name`."""
    kind = name.split("-")[0]
    if kind in ("sr", "sr_planar"):
        return "sr" in outputs and ("seg" in outputs) == (kind == "sr")
    if kind in ("capture", "minor_capture"):
        return "all_captures" in outputs or (kind == "capture" and "captures" in outputs)
    return kind in outputs


class ConfigSection(BaseModel):
    """An immutable TOML table. Keys are case-insensitive, and an unknown key is an error."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        lowered = {key.lower(): value for key, value in values.items()}
        if len(lowered) < len(values):
            ((repeated, _),) = Counter(map(str.lower, values)).most_common(1)
            raise ValueError(f"key `{repeated}` is given twice, in different letter case")
        valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in lowered.keys() - valid_keys:
            similar = difflib.get_close_matches(key, valid_keys, 1)
            hint = f"did you mean `{similar[0]}`?" if similar else f"use {', '.join(valid_keys)}"
            raise ValueError(f"unknown key `{key}`; {hint}")
        return lowered


class TlsConfig(ConfigSection):
    """The PEM files for mutual TLS."""

    certificate: ConfigPath
    key: ConfigPath
    # The CA certificate that must have signed the peer's certificate.
    authority: ConfigPath


class NodeConfig(ConfigSection):
    """`[node]`: the node's DICOM identity and listener."""

    ae_title: AeTitle = "PERINODE"
    host: str = "127.0.0.1"
    port: Port = 11112
    issuer: str = ""
    time_zone: ZoneInfo | None = None
    silent: bool = False
    max_associations: int = Field(default=64, ge=1)
    idle_seconds: Seconds = 60
    tls: TlsConfig | None = None


class PeerConfig(ConfigSection):
    """`[[peers]]`: a DIMSE or DICOMweb peer."""

    ae_title: AeTitle
    host: str = ""
    port: Port = 104
    # Set instead of `host` for a DICOMweb peer, whose `ae_title` is then only a name.
    url: str | None = None
    token_file: ConfigPath | None = None
    credentials_file: ConfigPath | None = None
    authority: ConfigPath | None = None
    roles: tuple[Annotated[PeerRole, _CaseInsensitive], ...] = Field(min_length=1)
    # Addresses or networks, besides `host`, from which the peer may connect.
    addresses: tuple[str, ...] = ()
    issuer: str | None = None
    retrieve: Annotated[Literal["move", "get"], _CaseInsensitive] = "move"
    outputs: tuple[Annotated[DicomOutput, _CaseInsensitive], ...] = DEFAULT_OUTPUTS
    commitment: bool = False
    tls: bool = False
    timeout_seconds: Seconds = 20

    @model_validator(mode="after")
    def _validate_protocol(self) -> Self:
        secret = self.token_file or self.credentials_file
        if bool(self.host) == bool(self.url):
            raise ValueError("give `host` for DIMSE or `url` for DICOMweb")
        if self.url is None:
            if secret or self.authority:
                raise ValueError("`token_file`, `credentials_file` and `authority` need a `url`")
            return self
        address = urlsplit(self.url)
        if (
            address.scheme not in ("http", "https")
            or not address.hostname
            or address.query
            or address.port == 0
        ):
            raise ValueError("`url` is the service's root, such as https://pacs.example/dicom-web")
        if address.username or (self.token_file and self.credentials_file):
            raise ValueError("put the secret in either `token_file` or `credentials_file`")
        if secret and address.scheme == "http" and not is_loopback(address.hostname):
            raise ValueError("beyond loopback, a secret is sent over https only")
        if "sender" in self.roles or self.commitment:
            raise ValueError(
                "a DICOMweb peer has no commitment, and sends with a token, not as a `sender`"
            )
        return self


class Hl7DestinationConfig(ConfigSection):
    """`[[hl7.destinations]]`: a receiver of ORU messages."""

    host: str
    port: Port = 2575
    name: Annotated[str, StringConstraints(strip_whitespace=True, max_length=64)] = ""
    # The receiver, for MSH-5 and MSH-6.
    application: str = ""
    facility: str = ""
    tls: bool = False
    authority: ConfigPath | None = None
    timeout_seconds: Seconds = 20

    @property
    def title(self) -> str:
        """The name in commands and messages: `name`, or else host and port."""
        return self.name or f"{self.host}:{self.port}"


class Hl7ListenerConfig(ConfigSection):
    """`[hl7.listener]`: the MLLP server for inbound messages."""

    host: str = "127.0.0.1"
    port: Port = 2575
    addresses: tuple[str, ...] = Field(min_length=1)
    issuer: str | None = None
    character_set: Annotated[Literal["utf-8", "latin-1", "windows-1252"], _CaseInsensitive] = (
        "utf-8"
    )
    tls: bool = False


class Hl7Config(ConfigSection):
    """`[hl7]`: outbound and inbound HL7."""

    destinations: tuple[Hl7DestinationConfig, ...] = ()
    listener: Hl7ListenerConfig | None = None


class AnalysisConfig(ConfigSection):
    """`[analysis]`: models, workers and timeouts."""

    model: ConfigPath | None = None
    detector_enabled: Annotated[bool, Field(alias="finder")] = True
    operating_point: Annotated[OperatingPoint, _CaseInsensitive] = "balanced"
    workers: int = Field(default=1, ge=1)
    scheduler: str | None = None
    scheduler_tls: TlsConfig | None = None
    # The wait after a study's last instance.
    debounce_seconds: Annotated[Seconds, Field(alias="quiet_seconds")] = 1.5
    # The maximum wait for the missing instances of an incomplete series.
    series_timeout_seconds: Annotated[Seconds, Field(alias="patience_seconds")] = 30
    timeout_seconds: Seconds = 900
    hold_for_review: bool = False

    @model_validator(mode="after")
    def _validate_scheduler_security(self) -> Self:
        if self.scheduler:
            address = urlsplit(self.scheduler if "://" in self.scheduler else f"//{self.scheduler}")
            if not (self.scheduler_tls or is_loopback(address.hostname or "")):
                raise ValueError(
                    f"`scheduler` is {self.scheduler}, beyond loopback, which needs [analysis.scheduler_tls]"
                )
        return self


class GuidelinesConfig(ConfigSection):
    """`[guidelines]`: the guideline for each study purpose."""

    screening: Annotated[Literal["lung_rads", "bts"], _SeparatorInsensitive] = "lung_rads"
    incidental: Annotated[Literal["fleischner", "bts"], _SeparatorInsensitive] = "fleischner"


class ScreeningConfig(ConfigSection):
    """`[programme]`: the screening programme's eligibility criteria and letters."""

    eligibility: Annotated[Literal["uspstf", "cms"], _CaseInsensitive] = "uspstf"
    name: str = "Lung screening programme"
    phone: str = ""
    letters: ConfigPath | None = None
    attempts_before_lost: int = Field(default=3, ge=1)


class PriorsConfig(ConfigSection):
    """`[priors]`: the limits on retrieving prior studies."""

    limit: int = Field(default=4, ge=2, le=50)
    # The limit for CT studies whose descriptions do not name the chest.
    unspecified_region_limit: Annotated[int, Field(alias="others", ge=0, le=50)] = 8
    wait_seconds: Seconds = 45


class StorageConfig(ConfigSection):
    """`[storage]`: image retention and the free-space limit."""

    retention_days: Annotated[float, Field(alias="keep_days", ge=0)] = 30
    min_free_gb: float = Field(default=1, ge=0)


class PurposeRuleConfig(ConfigSection):
    """`[[rules]]`: assigns `purpose` to a study whose `field` matches a pattern."""

    field: Annotated[
        Literal["description", "protocol", "body_part", "station", "sender"], _CaseInsensitive
    ] = "description"
    matches: re.Pattern[str]
    purpose: Annotated[Literal["screening", "incidental", "ignore"], _CaseInsensitive]


class PollConfig(ConfigSection):
    """`[poll]`: periodic queries of the archives for new studies."""

    interval_seconds: Annotated[Seconds, Field(alias="every_seconds")] = 300
    days: int = Field(default=3, ge=0)
    description: re.Pattern[str] = SCREENING_PATTERN


class BackfillConfig(ConfigSection):
    """`[backfill]`: the time window and rate for retrieving old studies."""

    hours: tuple[time, time] = (time(19), time(6))
    studies_per_hour: Annotated[float, Field(alias="studies_an_hour", gt=0)] = 60


class BackupConfig(ConfigSection):
    """`[backup]`: the daily backup."""

    directory: Annotated[ConfigPath, Field(alias="folder")]
    at: time = time(2)
    retention_count: Annotated[int, Field(alias="keep", ge=1)] = 7


class MonitorConfig(ConfigSection):
    """`[monitor]`: the listener for `/health` and `/metrics`."""

    host: str = "127.0.0.1"
    port: Port


class WebConfig(ConfigSection):
    """`[web]`: the web application's listener and authentication."""

    host: str = "127.0.0.1"
    port: Port = 8080
    certificate: ConfigPath | None = None
    key: ConfigPath | None = None
    proxy: IPvAnyNetwork | None = None
    user_header: str | None = None
    idle_minutes: float = Field(default=20, gt=0)

    @model_validator(mode="after")
    def _validate_transport_security(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("`certificate` and `key` go together")
        if not (is_loopback(self.host) or self.certificate or self.proxy):
            raise ValueError("beyond loopback, set `certificate` and `key`, or declare a `proxy`")
        if self.user_header and not self.proxy:
            raise ValueError("`user_header` is trusted only from a declared `proxy`")
        return self


class Config(ConfigSection):
    """The whole configuration file."""

    data_dir: ConfigPath
    database_url_file: ConfigPath | None = None
    database_url: SecretStr | None = None
    # `load_config` defaults it to `ERASURE_KEY_FILE_NAME` beside the configuration file.
    erasure_key_file: ConfigPath | None = None
    node: NodeConfig = NodeConfig()
    peers: tuple[PeerConfig, ...] = ()
    hl7: Hl7Config = Hl7Config()
    analysis: AnalysisConfig = AnalysisConfig()
    guidelines: GuidelinesConfig = GuidelinesConfig()
    screening: Annotated[ScreeningConfig, Field(alias="programme")] = ScreeningConfig()
    priors: PriorsConfig = PriorsConfig()
    storage: StorageConfig = StorageConfig()
    rules: tuple[PurposeRuleConfig, ...] = ()
    poll: PollConfig | None = None
    backfill: BackfillConfig = BackfillConfig()
    backup: BackupConfig | None = None
    monitor: MonitorConfig | None = None
    web: WebConfig | None = None

    @model_validator(mode="after")
    def _validate_peers(self) -> Self:
        titles = [peer.ae_title for peer in self.peers]
        for peer in self.peers:
            if titles.count(peer.ae_title) > 1:
                raise ValueError(f"peer {peer.ae_title} is listed twice; give it several roles")
            if peer.tls and self.node.tls is None:
                raise ValueError(f"peer {peer.ae_title} uses TLS, which needs [node.tls]")
        for title in (destination.title for destination in self.hl7.destinations):
            if title in titles:
                raise ValueError(f"two peers are named {title}; give the HL7 destination a `name`")
            titles.append(title)
        if self.hl7.listener and self.hl7.listener.tls and self.node.tls is None:
            raise ValueError("the HL7 listener uses TLS, which needs [node.tls]")
        return self

    def get_peers(self, role: PeerRole) -> list[PeerConfig]:
        """Return the peers that have `role`."""
        return [peer for peer in self.peers if role in peer.roles]

    def get_issuer(self, ae_title: str) -> str:
        """Return the default Issuer of Patient ID for objects from the peer `ae_title`."""
        issuers = (
            peer.issuer
            for peer in self.peers
            if peer.ae_title == ae_title and peer.issuer is not None
        )
        return next(issuers, self.node.issuer)

    @property
    def resolved_database_url(self) -> str:
        """The first that is set of the environment variable, the URL file, the URL and SQLite."""
        if url := os.environ.get(DATABASE_URL_VARIABLE):
            return url
        if self.database_url_file:
            return self.database_url_file.read_text().strip()
        if self.database_url:
            return self.database_url.get_secret_value()
        return f"sqlite:///{self.data_dir / 'ledger.sqlite'}"

    def get_datetime(self) -> datetime:
        """Return the current time in `node.time_zone`."""
        return clock.get_datetime(self.node.time_zone)

    def get_today(self) -> date:
        """Return the current date in `node.time_zone`."""
        return self.get_datetime().date()


def load_config(path: Path) -> Config:
    """Read and validate the TOML file at `path`. Relative paths start from its directory."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        values.setdefault("erasure_key_file", ERASURE_KEY_FILE_NAME)
        return Config.model_validate(values, context=path.resolve().parent)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        raise InputError(f"{path}: {format_validation_error(error)}") from None


def generate_initial_config(pacs: str, data_dir: str) -> str:
    """Return a minimal configuration as TOML. `pacs` has the form AE_TITLE@HOST:PORT."""
    if (parts := re.fullmatch(r"(.+)@\[?([^\]]+)\]?:(\d+)", pacs)) is None:
        raise InputError(f"--pacs takes AE_TITLE@HOST:PORT, not {pacs!r}")
    listen_host = "127.0.0.1" if is_loopback(parts[2]) else "0.0.0.0"
    # A JSON string is a valid TOML string.
    quoted_directory, quoted_ae_title, quoted_host = (
        json.dumps(part, ensure_ascii=False) for part in (data_dir, parts[1], parts[2])
    )
    text = (
        f"data_dir = {quoted_directory}\n\n"
        f'[node]\nae_title = "PERINODE"\nhost = "{listen_host}"\nport = 11112\n\n'
        f"[[peers]]\nae_title = {quoted_ae_title}\nhost = {quoted_host}\nport = {int(parts[3])}\n"
        'roles = ["sender", "archive", "destination"]\n'
    )
    try:
        Config.model_validate(tomllib.loads(text))
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None
    return text


def format_validation_error(error: ValidationError) -> str:
    """Format each error as `key.path: message`, with list indexes that start at 1."""
    problems: list[str] = []
    for problem in error.errors():
        location = ".".join(
            str(part + 1 if isinstance(part, int) else part) for part in problem["loc"]
        )
        message = problem["msg"].removeprefix("Value error, ")
        if problem["loc"][-1:] == ("ae_title",) and problem["type"] == "string_pattern_mismatch":
            message = "an AE title is 1 to 16 ASCII characters without a backslash"
        # An invalid item also makes its list too short, so that error is redundant.
        if problem["type"] != "too_short" or not problems:
            problems.append(f"{location}: {message}" if location else message)
    return "; ".join(problems)
