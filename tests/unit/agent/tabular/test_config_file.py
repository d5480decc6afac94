"""Configuration files as users save them."""

import pytest

from agent.config import load_config
from tests.support.environment import ROOT


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[node]\nprot = 1", "unknown key `prot`; did you mean `port`"),
        (
            '[[peers]]\nae_title = "A"\nhost = "h"\nroles = ["sendr"]',
            "peers.1.roles.1: Input should be 'sender'",
        ),
        ('[node]\nae_title = "A title that is far too long"', "1 to 16 ASCII"),
        ("[node]\nport = 70000", "node.port"),
        ("[node", "not valid TOML"),
        ('[web]\nhost = "0.0.0.0"', "beyond loopback"),
        ('[web]\nuser_header = "X-User"', "declared `proxy`"),
    ],
)
def test_config_error_names_cause(cli, tmp_path, text, cause):
    (tmp_path / "c.toml").write_text(f'data_dir = "data"\n{text}')
    assert cause in cli("serve", "--config", tmp_path / "c.toml", fails=True)


def test_config_loads_with_bom_and_crlf(tmp_path):
    example = ROOT / "conf" / "perinode.toml"
    (tmp_path / "c.toml").write_bytes(example.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_config(tmp_path / "c.toml").peers == load_config(example).peers


def test_init_writes_loadable_config(cli, tmp_path):
    cli("init", "--config", tmp_path / "new.toml", "--pacs", 'MY"PACS@localhost:104')
    config = load_config(tmp_path / "new.toml")
    assert (config.peers[0].ae_title, config.data_dir) == ('MY"PACS', tmp_path / "data")


def test_init_refuses_to_overwrite_config(cli, tmp_path):
    (tmp_path / "c.toml").write_text('data_dir = "data"')
    assert "already exists" in cli("init", "--config", tmp_path / "c.toml", fails=True)
