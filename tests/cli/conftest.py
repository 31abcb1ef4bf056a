from types import SimpleNamespace

import pytest

from calotype.cli import generate, main


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `calotype` in this process and an empty folder. `generate` stops where it would start the engine."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        done = SimpleNamespace(started=False)

        async def record(parsed, options, prompts, arguments, destination):
            vars(done).update(started=True, model=parsed.model, options=options, prompts=prompts, arguments=arguments)
            return 0

        monkeypatch.setattr(generate, "_generate", record)
        try:
            done.status = main([str(word) for word in words])
        except SystemExit as stop:
            done.status = stop.code
        done.out, done.err = capsys.readouterr()
        return done

    return run
