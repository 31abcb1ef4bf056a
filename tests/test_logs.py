"""A caller's text stays on its own line of the log, and a flood writes little."""

import logging
import re
from pathlib import Path

import calotype
from calotype import logs


def test_a_message_is_one_line_and_no_line_of_a_traceback_starts_one(caplog):
    logger = logs.get_logger("calotype.test")
    try:
        raise ValueError("a\nFORGED \x1b[2J")
    except ValueError:
        logger.exception("cannot read %s", "狐 100%\r\nFORGED\u2028\udcff")
    first, *rest = caplog.text.splitlines()
    assert first.endswith(r"cannot read 狐 100%\r\nFORGED\u2028\udcff")
    assert rest[-2:] == ["    ValueError: a", r"    FORGED \x1b[2J"]
    assert all(line.startswith("    ") for line in rest)


def test_every_logger_of_the_package_is_of_this_kind():
    sources = (path for path in Path(calotype.__file__).parent.rglob("*.py") if path.name != "logs.py")
    assert [path for path in sources if re.search(r"logger = logging\.getLogger", path.read_text())] == []


def test_a_throttle_counts_each_place_apart_and_starts_again_after_a_minute(caplog, monkeypatch):
    logger = logging.getLogger("throttled")
    logger.addFilter(logs.Throttle())
    for now in (1000, 1059, 1061):
        monkeypatch.setattr(logs.time, "monotonic", lambda now=now: now)
        for number in range(500):
            logger.warning("flood %d", number)
        logger.warning("rare")
    assert caplog.messages.count("rare") == 3
    assert len(caplog.messages) == 2 * 100 + 3
    assert caplog.messages[99] == "flood 99 (more lines like this are left out for up to a minute)"
