import signal
import subprocess

import pytest

from harness.testing import bash, reply
from tests import foreign_images
from tests.cli.driving import next_event, records, through

FOR_EVER = "echo begun; sleep 600"


def test_a_piped_run_then_diff_apply_fork_show_and_rm(farhand, model, project):
    (project / ".gitignore").write_text("node_modules\n")
    (project / "node_modules").mkdir()
    (project / "node_modules/big.js").write_text("")
    server = model(reply("Adding.", bash("echo two >> notes.txt; echo $MINE")), "All done.")

    done = farhand(
        "run",
        "--session",
        "first",
        "--env",
        farhand.mark,
        "--env",
        "MINE",
        *through(server),
        stdin="Add twø\n".encode(),
        MINE="passed",
    )
    assert "node_modules" in done.err
    assert b"\x1b" not in done.stdout + done.stderr
    for expected in ("> Add twø", "Adding.", "│ passed", "All done.", "1 file changed, +1 -0", "2 turns"):
        assert expected in done.out
    assert done.out.endswith("Next: farhand diff first, then farhand apply first\n")
    assert (project / "notes.txt").read_text() == "one\n"

    subprocess.run(["git", "apply", "--check"], input=farhand("diff").stdout, cwd=project, check=True)
    assert "farhand apply first" in farhand("rm", "fi", status=1).err
    assert farhand("fork", "fi", "--at", "1", "--session", "second").out == "second\n"
    assert "Forked from first at turn 1" in farhand("show", "se").out
    assert [
        each["text"]
        for each in records(farhand("show", "fi", "--json").out)
        if each["type"] == "model_replied"
    ] == ["Adding.", "All done."]
    assert not farhand("apply", "fi").err
    assert (project / "notes.txt").read_text() == "one\ntwo\n"
    farhand("rm", "--force", "first", "second")
    assert farhand.containers() == []


def test_the_check_decides_the_status_and_whether_to_apply(farhand, model, project):
    server = model(bash("echo two >> notes.txt"), bash("echo three >> notes.txt"))
    options = ("--max-turns", "1", "--apply", "--json")

    failed = farhand("run", "Go", "--check", "grep three notes.txt", *options, *through(server), status=1)
    events = records(failed.out)
    assert {each["version"] for each in events} == {1}
    assert (events[-1]["status"], events[-1]["check"]["exit_code"]) == ("out_of_budget", 1)
    assert (project / "notes.txt").read_text() == "one\n"

    # The session's own model, endpoint, budget and check stand, whatever the variables say.
    passed = farhand("resume", "--apply", "--json", FARHAND_MODEL="anthropic:other", FARHAND_CHECK="false")
    assert records(passed.out)[-1]["applied"] == ["notes.txt"]
    assert (project / "notes.txt").read_text() == "one\ntwo\nthree\n"


def test_a_spent_budget_exits_with_3(farhand, model):
    done = farhand("run", "Go", "--max-turns", "1", *through(model(bash("true"))), status=3)
    assert "budget" in done.err
    assert "Next: farhand resume" in done.out


def test_sigterm_stops_cleanly_and_says_how_to_resume(farhand, model):
    server = model(bash(f"echo two >> notes.txt; {FOR_EVER}"))
    running = farhand.start("run", "Go", "--json", "--session", "s", *through(server))
    next_event(running, "call_output")
    running.send_signal(signal.SIGTERM)
    outcome = next_event(running, "outcome")
    assert (outcome["status"], [each["path"] for each in outcome["changes"]]) == ("stopped", ["notes.txt"])
    assert running.wait() == 130
    assert b"farhand resume s" in running.stderr.read()


def test_a_reader_that_goes_away_stops_the_run(farhand, model):
    running = farhand.start("run", "Go", "--json", *through(model(bash("while :; do date; sleep .1; done"))))
    next_event(running, "call_began")
    running.stdout.close()
    assert b"Traceback" not in running.stderr.read()
    assert running.wait() == 130
    assert records(farhand("sessions", "--json").out)[0]["status"] == "stopped"


def test_ctrl_c_in_a_pipeline_counts_once_although_it_ends_the_reader_too(farhand, model):
    running = farhand.start("run", "Go", "--json", *through(model(bash(FOR_EVER))))
    next_event(running, "call_output")
    running.stdout.close()
    running.send_signal(signal.SIGINT)
    assert b"Left at once" not in running.stderr.read()
    assert running.wait() == 130


@pytest.mark.slow
def test_send_cancel_and_stop_reach_a_live_run_and_say_when_there_is_none(farhand, model):
    server = model(reply(bash(FOR_EVER), bash(FOR_EVER)), "Noted.", "One left.", "Back.")
    running = farhand.start("run", "Go", "--json", "--session", "s1", *through(server))
    call = next_event(running, "call_began")["call_id"]

    assert farhand("send", "s", "Hurry", "--id", "once").out == "Sent to s1.\n"
    assert next_event(running, "model_replied")["text"] == "Noted."
    assert f"Still running: {call}" in farhand("show").out
    farhand("stop", "--call", call[:-2])
    assert next_event(running, "call_finished")["call_id"] == call
    next_event(running, "model_replied")
    farhand("stop")
    assert next_event(running, "outcome")["exit_status"] == running.wait() == 130

    assert "no coordinator is live" in farhand("stop").out
    assert "no coordinator is live" in farhand("send", "Later on").out
    resumed = farhand("resume", "And now").out
    assert "> Later on" in resumed
    assert "> And now" in resumed
    assert "Back." in resumed


@pytest.mark.slow
def test_no_copy_works_in_the_images_own_folder_and_a_late_message_is_not_called_heard(farhand, model):
    server = model(bash("pwd >where"), "Done.")
    image = ("--no-copy", "--image", foreign_images.non_root())
    running = farhand.start("run", "Go", "--json", *image, "--check", "sleep 600", *through(server))
    while "Checking" not in next_event(running, "notice")["text"]:
        pass

    assert "between runs" in farhand("send", "One more thing").out
    farhand("stop")

    assert "has not reached the model" in next_event(running, "notice")["text"]
    assert running.wait() == 130
    assert "+/srv/app" in farhand("diff").out


@pytest.mark.slow
def test_diff_and_apply_say_when_the_last_changes_are_only_in_the_sandbox(farhand, model, project):
    server = model(bash(f"echo two >> notes.txt; {FOR_EVER}", timeout=600), "Done.")
    process = farhand.start("run", "Go", "--session", "cut", "--json", *through(server))
    next_event(process, "call_output")
    assert "still running" in farhand("diff").err

    process.kill()
    process.wait()
    for command in ("diff", "apply"):
        assert "farhand resume cut" in farhand(command).err
    assert (project / "notes.txt").read_text() == "one\n"
