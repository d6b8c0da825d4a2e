"""The progress lines that commands log where there is no terminal."""

from mercury_serve.cli import output


def test_the_time_left_counts_only_the_work_of_this_run(capsys, monkeypatch):
    times = iter([100.0, 105.0, 110.0, 111.0])
    with monkeypatch.context() as patch, output.progress_display() as progress:
        patch.setattr(output.time, "monotonic", lambda: next(times))
        for done in (500, 510, 520, 1000):
            progress("Writing", done, 1000)
    assert capsys.readouterr().err.splitlines() == [
        "Writing: 500/1000",
        "Writing: 520/1000, about 0:04:00 left",
        "Writing: 1000/1000",
    ]
