"""A Flask application with a bug and a test suite that needs Postgres, and a session that mends it."""

from harness import Agent, SandboxSpec
from harness.testing import ScriptedModel, bash
from tests.agent.watching import newest
from tests.environments.files import put

PASSWORD = "a-password-for-no-history"

COMPOSE = """\
services:
  web:
    image: IMAGE
    command: python3 -m flask --app notes run --host 0.0.0.0
    working_dir: /srv/notes
    volumes: [".:/srv/notes"]
    environment:
      DATABASE_URL: postgresql://postgres:${DB_PASSWORD}@db/postgres
    depends_on:
      migrate: {condition: service_completed_successfully}
    healthcheck: {test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/5000"], interval: 1s, retries: 120}
  migrate:
    image: IMAGE
    command: psql -h db -U postgres -v ON_ERROR_STOP=1 -f /schema/tables.sql
    environment: {PGPASSWORD: "${DB_PASSWORD}"}
    volumes: ["./schema:/schema:ro"]
    depends_on:
      db: {condition: service_healthy}
  db:
    image: IMAGE
    user: postgres
    environment: {PGDATA: /tmp/data, PASSWORD: "${DB_PASSWORD}"}
    command:
      - bash
      - -ec
      - |
        if [ ! -d $$PGDATA ]; then
          initdb --no-sync --auth scram-sha-256 --pwfile <(echo $$PASSWORD)
          echo 'host all all all scram-sha-256' >>$$PGDATA/pg_hba.conf
        fi
        exec postgres -h '*' -k /tmp -c fsync=off -c jit=off
    stop_signal: SIGINT
    healthcheck: {test: pg_isready -h 127.0.0.1, interval: 1s, retries: 120}
"""

APPLICATION = """\
import os
from contextlib import closing

import psycopg2
from flask import Flask, request

app = Flask(__name__)


def query(sql, *values):
    with closing(psycopg2.connect(os.environ["DATABASE_URL"])) as db, db, db.cursor() as cursor:
        cursor.execute(sql, values)
        return cursor.fetchall()


@app.post("/notes")
def add():
    return {"id": query("insert into notes (text) values (%s) returning id", request.json["text"])[0][0]}, 201


@app.get("/notes")
def search():
    return [text for (text,) in query("select text from notes where text like %s", f"%{request.args['q']}%")]
"""

TESTS = """\
import json
from urllib.request import urlopen

import pytest

from notes import app, query


@pytest.fixture
def client():
    query("delete from notes returning id")
    client = app.test_client()
    assert client.post("/notes", json={"text": "Buy Milk"}).status_code == 201
    return client


def test_the_running_server_finds_a_note(client):
    assert json.load(urlopen("http://web:5000/notes?q=Buy")) == ["Buy Milk"]


def test_search_ignores_case(client):
    assert client.get("/notes?q=milk").json == ["Buy Milk"]
"""


async def mend_and_check(project, image, **engine):
    """Run the session with these fields of a spec, assert on all of it, and return its outcome."""
    files = {
        "compose.yaml": COMPOSE.replace("IMAGE", image),
        ".env": f"DB_PASSWORD={PASSWORD}\n",
        ".gitignore": "__pycache__/\n",
        "schema/tables.sql": "create table if not exists notes (id serial primary key, text text);\n",
        "notes.py": APPLICATION,
        "test_notes.py": TESTS,
    }
    put(project, files)
    tests = "python3 -m pytest -q -p no:cacheprovider"
    mend = 'text=$(<notes.py); echo "${text/text like/text ilike}" >notes.py'
    model = ScriptedModel([bash(tests, wait=120), bash(mend), "Mended."])
    spec = SandboxSpec(compose=project / "compose.yaml", service="web", **engine)
    outcome = await Agent(model, sandbox=spec, workspace=project, check=tests).run("Mend the search.")

    assert "db: at the host db" in model.requests[0].system
    assert "1 failed, 1 passed" in newest(model.requests[1])
    assert outcome.check.passed, outcome.check.output
    assert "2 passed" in outcome.check.output
    outcome.workspace.apply()
    mended = files | {"notes.py": APPLICATION.replace("text like", "text ilike")}
    assert {name: (project / name).read_text() for name in files} == mended
    assert outcome.patch_utf8.count("diff --git") == 1
    return outcome
