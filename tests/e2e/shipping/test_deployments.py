"""Apps that share a source move together, and a deployment can be undone."""

import json
import subprocess

from tests.e2e.shipping.projects import SERVER, WORKER, Project, listed, version
from tests.harness.apps import http_app
from tests.harness.traffic.load import Load


def shop(cluster, **web):
    """Its `prepare` and `pre_deploy` run files of the project, and note each time that they do."""
    project, notes = Project(cluster), cluster.directory
    project.write(**{"build.sh": "echo building", "migrate.sh": "echo migrating"})
    code = {"prepare": f"echo $TOWPATH_NODE >>{notes}/built; sh build.sh"}
    code |= {"pre_deploy": f"cat version >>{notes}/migrated; sh migrate.sh"}
    project.define(web=SERVER | code | {"replicas": 2} | web, mailer=WORKER | code)
    return project


def noted(cluster, name):
    return (cluster.directory / name).read_text()


def revisions(cluster):
    apps = cluster.status()["apps"]
    return {name: {r["revision"] for r in app["replicas"].values()} for name, app in apps.items()}


def test_prepare_runs_once_on_a_node_and_pre_deploy_once_in_the_cluster(cluster):
    cluster.start(nodes=2)
    project = shop(cluster)
    said = project.apply("--wait").stderr
    assert "prepare on n1 | building" in said and "pre_deploy on n1 | migrating" in said
    assert sorted(noted(cluster, "built").split()) == ["n1", "n2"]
    project.write(version="2")
    with Load(cluster.urls, "/web") as load:
        project.apply("--wait")
        cluster.cli("restart", "web", "--wait")
        cluster.cli("rollback", "web", "--to", "1", "--wait")
        assert revisions(cluster) == {"web": {1}, "mailer": {1}}
        project.apply("--wait")
        cluster.cli("undo", "--wait")
    load.assert_clean()
    assert (noted(cluster, "migrated"), version(cluster.node)) == ("12", "1")
    assert len(noted(cluster, "built").split()) == 4


def test_whichever_step_fails_all_serve_on_with_the_old_revision(cluster):
    cluster.start(nodes=2)
    project = shop(cluster)
    project.apply("--wait")
    faults = {"build.sh": "prepare exited with code 4", "migrate.sh": "pre_deploy that exited"}
    faults |= {"worker.sh": "exited with code 4"}
    with Load(cluster.urls, "/web") as load:
        for number, (name, cause) in enumerate(faults.items(), 2):
            good = (project.directory / name).read_text()
            project.write(version=str(number), **{name: "echo broken; exit 4"})
            failed = project.apply("--wait", check=False)
            assert failed.returncode == 1 and "rolled back" in failed.stderr
            cluster.settle()
            assert revisions(cluster) == {"web": {1}, "mailer": {1}}
            assert cause in cluster.cli("status").stdout
            project.write(**{name: good})
    load.assert_clean()
    assert load.answered("version").keys() <= {"1", "4"} and noted(cluster, "migrated") == "134"
    refused = cluster.cli("rollback", "web", "--to", "3", check=False)
    assert "has not succeeded" in refused.stderr
    assert [each["outcome"] for each in listed(cluster, "deployments")] == ["SUCCEEDED"] + [
        "FAILED"
    ] * 3


def test_a_failed_first_pre_deploy_waits_for_an_apply_and_a_newer_one_for_it(cluster):
    cluster.start()
    project, gate = shop(cluster), cluster.directory / "gate"
    project.write(**{"migrate.sh": f"test -e {gate}"})
    assert project.apply("--wait", check=False).returncode == 1
    assert "apply it again" in cluster.cli("restart", "web", check=False).stderr
    cluster.cli("scale", "web", "2")
    cluster.controller.restart()
    cluster.wait(lambda: {app["state"] for app in cluster.status()["apps"].values()} == {"FAILED"})
    assert (noted(cluster, "migrated"), revisions(cluster)) == (
        "1",
        {"web": set(), "mailer": set()},
    )
    gate.touch()
    project.apply("--wait")

    project.write(version="2", **{"migrate.sh": f"while [ -e {gate} ]; do sleep 0.1; done"})
    project.apply()
    cluster.wait(lambda: noted(cluster, "migrated") == "112", "the slow migration")
    project.write(version="3", **{"migrate.sh": "true"})
    project.apply()
    cluster.node.restart(kill=True)
    cluster.wait(lambda: "the pre_deploy of" in cluster.app("web")["message"])
    assert (noted(cluster, "migrated"), version(cluster.node)) == ("112", "1")
    gate.unlink()
    cluster.settle()
    assert (noted(cluster, "migrated"), version(cluster.node)) == ("1123", "3")
    assert [run["state"] for run in listed(cluster, "runs")] == ["FAILED"] + ["SUCCEEDED"] * 3


def test_a_worker_waits_for_the_promotion_of_a_canary(cluster):
    cluster.start()
    project = shop(cluster, canary="50%")
    project.apply("--wait")
    for number, ending, outcome in [(2, "rollback", 1), (3, "promote", 3)]:
        project.write(version=str(number))
        project.apply("--wait")
        assert revisions(cluster) == {"web": {1, number}, "mailer": {1}}
        assert "waits for `towpath promote web`" in cluster.app("mailer")["message"]
        cluster.cli(ending, "web", "--wait")
        cluster.settle()
        assert revisions(cluster) == {"web": {outcome}, "mailer": {outcome}}


def test_undo_returns_routes_counts_and_apps_of_its_own_project_alone(cluster):
    cluster.start()
    name = cluster.cli("token", "create", "--role", "admin", "--name", "ci").stdout.strip()

    def apply(project, *flags, check=True, **apps):
        path = cluster.directory / f"{project}.json"
        path.write_text(json.dumps({"project": project, "apps": apps}))
        return cluster.cli(
            "apply", path, "--wait", *flags, check=check, env={"TOWPATH_TOKEN": name}
        )

    apply("shop", web=http_app(), old=http_app())
    apply("blog", posts=http_app())
    refused = apply("blog", web=http_app("2"), check=False).stderr
    assert "project shop" in refused and "--take-over" in refused
    apply(
        "shop",
        "--prune",
        "-m",
        "Move",
        web=http_app("2", route="/moved", replicas=2),
        new=http_app(),
    )
    assert cluster.status()["apps"].keys() == {"web", "new", "posts"}
    last = listed(cluster, "deployments")[-1]
    assert (last["id"], last["by"], last["message"]) == (3, "ci", "Move")
    assert (last["apps"], last["outcome"]) == ({"web": 2, "new": 1, "old": None}, "SUCCEEDED")

    apply("blog", "--take-over", posts=http_app(), new=http_app())
    cluster.cli("undo", "3", "--wait")
    assert cluster.status()["apps"].keys() == {"web", "old", "new", "posts"}
    assert (version(cluster.node), len(cluster.replicas("web"))) == ("1", 1)
    assert cluster.node.get("/moved").status == 404

    apply("blog", "--take-over", web=http_app("3"))
    assert "was made by ci" in cluster.cli("undo", check=False).stderr
    cluster.cli("undo", "--project", "blog", "--wait")
    assert (cluster.app("web")["project"], version(cluster.node)) == ("shop", "1")


def test_check_lists_what_is_sent_and_a_deployment_has_its_commit(cluster):
    cluster.start()
    project = Project(cluster)
    project.define(web=SERVER)
    project.write(**{".gitignore": "notes", "notes": "private"})
    git = ["git", "-C", project.directory, "-c", "user.name=test", "-c", "user.email=test@test"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run([*git, *words], check=True)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    sent = cluster.cli("check", project.file).stderr.splitlines()
    assert "  replica.py" in sent and "  notes" not in sent
    project.apply()
    project.write(version="2")
    project.apply()
    deployments = cluster.call("GET", "/v1/deployments")["deployments"]
    assert [each["commit"] for each in deployments] == [head, f"{head}-dirty"]


def test_there_is_no_undo_to_a_revision_that_never_served(cluster):
    cluster.start()
    cluster.put("web", {"command": "exit 1"})
    cluster.deploy("web", http_app())
    refused = cluster.cli("undo", check=False)
    assert refused.returncode == 1 and "No revision of web had served" in refused.stderr
