"""The manual agrees with the product."""

import ast
import re
import tomllib
from typing import get_args

import pytest
import typer

from agent import cli
from agent.config import Config, ConfigSection, load_config
from agent.screening.imports.importer import IMPORT_SCHEMAS
from cadcore.training.recipes import RECIPES
from docs.generate import fill_generated_blocks
from tests.support.environment import ROOT
from tests.support.manual import PAGES, extract_commands, extract_examples, read_page
from tests.support.peers.hl7 import validate_message

EXAMPLE_CONFIG = (ROOT / "conf" / "perinode.toml").read_text()
UNCOMMENTED_CONFIG = re.sub(r"^# (\w+ = |\[)", r"\1", EXAMPLE_CONFIG, flags=re.M)
# These exclude a key that the example sets, so its comments name them instead.
ALTERNATIVE_KEYS = {"database_url", "peers.credentials_file", "hl7.destinations.authority"}


@pytest.mark.parametrize("name", sorted(PAGES))
def test_page_has_current_generated_tables(name):
    assert fill_generated_blocks(read_page(name)) == read_page(name), "run `make docs`"


def test_links_lead_to_existing_files():
    targets = [
        page.parent / target
        for name, page in PAGES.items()
        for target in re.findall(r"\]\(([^)#]+)", read_page(name))
    ]
    assert targets and [target for target in targets if not target.exists()] == []


def test_named_test_paths_exist():
    text = "".join(map(read_page, PAGES))
    paths = re.findall(r"\btests/[\w/.]*\w", text)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_example_commands_parse():
    group = typer.main.get_command(cli.app)
    for name in PAGES:
        for command, *arguments in extract_commands(name):
            assert group.commands[command].make_context(command, arguments).command.name == command


def test_troubleshooting_page_quotes_the_products_messages():
    literals = "\n".join(
        node.value
        for path in (ROOT / "agent").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quotes = re.findall('"([^"]+)"', re.sub("`[^`]*`", "", read_page("troubleshooting.md")))
    assert quotes and [quote for quote in quotes if quote not in literals] == []


def test_example_hl7_message_is_valid():
    assert "OBX" in validate_message(extract_examples("hl7.md", "hl7")[0].replace("\n", "\r"))


def list_setting_paths(section, prefix=""):
    for key, field in section.model_fields.items():
        key = field.alias or key
        yield prefix + key
        for member in (field.annotation, *get_args(field.annotation)):
            if isinstance(member, type) and issubclass(member, ConfigSection):
                yield from list_setting_paths(member, f"{prefix}{key}.")


def list_toml_paths(table, prefix=""):
    for key, value in table.items():
        yield prefix + key
        for member in value if isinstance(value, list) else [value]:
            if isinstance(member, dict):
                yield from list_toml_paths(member, f"{prefix}{key}.")


def test_example_config_has_every_setting_in_its_section():
    documented = set(list_toml_paths(tomllib.loads(UNCOMMENTED_CONFIG)))
    assert set(list_setting_paths(Config)) - documented == ALTERNATIVE_KEYS
    assert all(f"`{path.split('.')[-1]}`" in EXAMPLE_CONFIG for path in ALTERNATIVE_KEYS)


def test_example_config_shows_the_defaults(tmp_path):
    (tmp_path / "all.toml").write_text(UNCOMMENTED_CONFIG)
    example, defaults = load_config(tmp_path / "all.toml"), Config(data_dir=tmp_path)
    for name in ("priors", "storage", "backfill", "guidelines"):
        assert getattr(example, name) == getattr(defaults, name)
    examples = {"model", "scheduler", "scheduler_tls"}
    assert example.analysis.model_dump(exclude=examples) == defaults.analysis.model_dump(
        exclude=examples
    )


def test_minimal_config_example_loads(tmp_path):
    (tmp_path / "minimal.toml").write_text(extract_examples("configuration.md", "toml")[0])
    assert load_config(tmp_path / "minimal.toml").web.port == 8080


def test_training_guide_names_every_recipe():
    names = {re.sub("-(2d|no-size).*", "", name) for name in RECIPES}
    assert {name for name in names if f"`{name}`" not in read_page("training.md")} == set()


def test_coordinator_guide_names_every_import_column():
    columns = {
        column for kind in IMPORT_SCHEMAS.values() for column in kind.required + kind.optional
    }
    assert {name for name in columns if f"`{name}`" not in read_page("coordinator.md")} == set()


def test_architecture_page_names_existing_paths():
    paths = re.findall(r"`(\w+/[\w/]+(?:\.py)?)`", read_page("architecture.md"))
    missing = {
        path for path in paths if not ((ROOT / path).exists() or (ROOT / "agent" / path).exists())
    }
    assert paths and missing == {"cache/decoded"}
