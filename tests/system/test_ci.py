"""Other CI services and other kinds of clone. What git couldn't look at is never called absent."""

import json
import shutil
import subprocess

import pytest

from pytest_ortperf.system import ci
from pytest_ortperf.system.git import Repository
from tests import graphs

REGRESSED = (1, "regressed", "replay")


@pytest.mark.parametrize("name", ["TF_BUILD", "TEAMCITY_VERSION", "CODEBUILD_BUILD_ID", "JENKINS_URL"])
def test_a_service_that_does_not_set_ci_is_recognised(project, name):
    assert not ci.in_ci()
    project.setenv(**{name: "True"})
    assert ci.in_ci()
    project.setenv(CI="false")
    assert not ci.in_ci()


@pytest.mark.parametrize(
    ("variables", "target"),
    [
        ({"SYSTEM_PULLREQUEST_TARGETBRANCH": "refs/heads/release/2"}, "release/2"),
        ({"CODEBUILD_WEBHOOK_BASE_REF": "refs/heads/main"}, "main"),
        ({"gitlabTargetBranch": "main", "gitlabMergeRequestIid": "7"}, "main"),
        ({"gitlabTargetBranch": "feature", "gitlabMergeRequestIid": ""}, None),
        ({"CI": "woodpecker", "CI_COMMIT_TARGET_BRANCH": "main"}, "main"),
        ({"CI_EXTERNAL_PULL_REQUEST_TARGET_BRANCH_NAME": "main"}, "main"),
        ({"CHANGE_TARGET": "main"}, "main"),
        ({"TRAVIS_BRANCH": "main", "TRAVIS_PULL_REQUEST": "7"}, "main"),
        ({"TRAVIS_BRANCH": "main", "TRAVIS_PULL_REQUEST": "false"}, None),
        ({"GITHUB_EVENT_NAME": "merge_group", "GITHUB_REF": "refs/heads/gh-readonly-queue/a/b/pr-7-abc123"}, "a/b"),
        ({"GITHUB_EVENT_NAME": "push", "GITHUB_BASE_REF": ""}, None),
    ],
)
def test_the_target_branch_is_read_where_a_service_names_it(project, variables, target):
    project.setenv(**variables)
    assert getattr(ci.pull_request(), "target", None) == target


def test_teamcity_names_the_target_in_a_file(project):
    parameters = project.write("a:b.properties", "teamcity.pullRequest.target.branch=refs/heads/main\r\n")
    escaped = str(parameters).replace(":", r"\:")
    project.setenv(
        TEAMCITY_BUILD_PROPERTIES_FILE=project.write("build", f"teamcity.configuration.properties.file={escaped}\n")
    )
    assert ci.pull_request().target == "main"


@pytest.fixture
def branch(repo):
    """It is twice as slow, and its own baseline would let it pass."""
    repo.git("switch", "-c", "feature")
    repo.baseline_path().unlink()
    repo.model(2.0)
    repo.gate()
    repo.commit()
    return repo


def event(repo, name, **content):
    path = repo.write(repo.outside / "event.json", json.dumps(content))
    repo.setenv(GITHUB_EVENT_NAME=name, GITHUB_EVENT_PATH=path)


def test_azure_is_judged_by_its_base_in_a_shallow_clone(branch):
    branch.clone("--depth=1")
    branch.setenv(CI="", TF_BUILD="True", SYSTEM_PULLREQUEST_TARGETBRANCH="refs/heads/main")
    assert branch.gate().outcome == REGRESSED


def test_azure_without_credentials_gets_its_own_remedy(branch):
    branch.clone("--depth=1")
    branch.git("remote", "set-url", "origin", branch.outside / "out-of-reach")
    branch.setenv(TF_BUILD="True", SYSTEM_PULLREQUEST_TARGETBRANCH="refs/heads/main")
    assert branch.gate().refused("persistCredentials: true")


def test_a_merge_queue_is_judged_by_what_it_was_built_on(branch):
    base = branch.git("rev-parse", "main")
    branch.clone("--depth=1")
    event(branch, "merge_group", merge_group={"base_sha": base, "base_ref": "refs/heads/main"})
    ran = branch.gate()
    assert (ran.outcome, ran.report["base"]) == (REGRESSED, {"ref": "main", "commit": base})


def test_pull_request_target_does_not_compare_main_with_itself(branch):
    ends = {end: {"sha": branch.git("rev-parse", name)} for end, name in (("base", "main"), ("head", "feature"))}
    event(branch, "pull_request_target", pull_request=ends)
    branch.setenv(GITHUB_BASE_REF="main")
    assert branch.gate().outcome == REGRESSED
    branch.git("switch", "main")
    assert branch.gate().refused("compare main with itself")


@pytest.mark.parametrize("how", ["flag", "kept checkout"])
def test_a_stale_base_does_not_blame_the_branch_for_what_main_did(repo, how):
    origin = repo.root
    repo.clone()
    clone, repo.root = repo.root, origin
    repo.enter(origin)
    repo.model(2.0)
    repo.gate("--ort-update")
    moved_on = repo.commit()
    repo.git("branch", "feature")
    repo.root = clone
    repo.enter(clone)
    if how == "flag":
        repo.git("fetch", "origin")
        repo.git("switch", "feature")
        ran = repo.gate("--ort-base=main")
    else:
        repo.git("fetch", "origin", "feature")
        repo.git("switch", "feature")
        repo.setenv(CHANGE_TARGET="main")
        ran = repo.gate()
    assert (ran.case["verdict"], ran.report["base"]["commit"]) == ("unchanged", moved_on)


def test_a_partial_clone_fetches_the_base_or_says_that_it_cannot(branch):
    branch.git("config", "uploadpack.allowFilter", "true")
    branch.clone("--filter=blob:none")
    assert branch.gate("--ort-base=origin/main", "--ort-offline").refused("can't be read", "without a filter")
    assert branch.gate("--ort-base=origin/main").outcome == REGRESSED


def test_a_history_that_cannot_be_fetched_is_not_cut_short_in_silence(branch):
    branch.git("config", "uploadpack.allowFilter", "true")
    branch.clone("--filter=blob:none")
    branch.git("remote", "set-url", "origin", branch.outside / "gone")
    assert branch.ortperf("history").refused("can't be read", "without a filter")


def test_a_partial_clone_needs_only_the_baselines_of_its_cases(repo):
    repo.model(1.0, "other.onnx")
    repo.pytest("--ort-model=other.onnx", "--ort-threads=1")
    repo.commit()
    repo.baseline_path("other.onnx").unlink()
    repo.commit()
    repo.git("config", "uploadpack.allowFilter", "true")
    repo.clone("--filter=blob:none")
    assert repo.gate("--ort-base=HEAD~1", "--ort-offline").outcome == (0, "unchanged", "none")


@pytest.mark.parametrize("text", ["{", "<<<<<<< ours\n{}\n=======\n{}\n>>>>>>> theirs\n"])
def test_a_broken_baseline_of_the_base_is_not_to_be_mended_in_the_work_tree(repo, text):
    whole = repo.baseline_path().read_text()
    for content in (text, whole):
        repo.baseline_path().write_text(content)
        repo.commit()
    assert repo.gate("--ort-base=HEAD~1").refused("Repair it on that branch")


def test_each_version_of_a_file_is_read_whole(project):
    texts = ["one\n\ntwo\n", "", "no end of line"]
    for text in texts:
        project.write('folder/a "file.json', text)
        project.commit("a subject with spaces")
    repository = Repository(project.root)
    versions = repository.versions_below("folder")
    assert {(version.path, version.commit.subject) for version in versions} == {
        ('folder/a "file.json', "a subject with spaces")
    }
    assert repository.blobs([version.blob for version in versions]) == [text.encode() for text in texts]
    assert repository.blob_ids("HEAD", "folder") == {'folder/a "file.json': versions[-1].blob}


def test_a_commit_may_have_no_subject(project):
    project.commit()
    project.write("folder/a.json", "{}")
    project.git("add", "-A")
    project.git("commit", "--allow-empty-message", "-m", "")
    assert [version.commit.subject for version in Repository(project.root).versions_below("folder")] == [""]


def test_a_model_in_a_submodule_is_replayed(project, script):
    project.setenv(GIT_CONFIG_COUNT=1, GIT_CONFIG_KEY_0="protocol.file.allow", GIT_CONFIG_VALUE_0="always")
    zoo, flags = project.outside / "zoo", ["--ort-model=zoo/m.onnx", "--ort-threads=1"]
    project.git("init", zoo)
    project.commit()

    def publish(cost):
        project.model(cost, zoo / "m.onnx")
        project.git("-C", zoo, "add", "-A")
        project.git("-C", zoo, "commit", "-m", "model")

    publish(1.0)
    project.git("submodule", "add", zoo.as_uri(), "zoo")
    assert "isn't in git" not in project.pytest(*flags).text
    project.commit()
    publish(2.0)
    project.git("-C", "zoo", "pull")
    project.commit()
    project.clone("--recurse-submodules", "--shallow-submodules")
    assert project.pytest(*flags).outcome == REGRESSED
    assert project.pytest(*flags, "--ort-against=git:HEAD~1").outcome == REGRESSED


def test_a_project_that_is_a_submodule_is_judged_by_the_commit_that_the_base_pins(branch):
    outer = branch.outside / "outer"
    branch.git("init", outer)
    branch.git("-C", outer, "-c", "protocol.file.allow=always", "submodule", "add", "-b", "main", branch.root, "inner")
    branch.git("-C", outer, "commit", "-m", "pin main")
    branch.git("-C", outer, "switch", "-c", "upgrade")
    branch.git("-C", outer / "inner", "switch", "feature")
    branch.git("-C", outer, "commit", "-am", "pin feature")
    branch.enter(outer / "inner")
    branch.setenv(GITHUB_BASE_REF="main")
    assert branch.gate().outcome == REGRESSED


@pytest.mark.parametrize(("fault", "cause"), [("owner", "safe.directory"), ("no git", "git isn't installed")])
def test_a_repository_that_git_cannot_read_is_not_taken_for_none(branch, fault, cause):
    branch.clone()
    branch.setenv(**({"PATH": branch.outside} if fault == "no git" else {"GIT_TEST_ASSUME_DIFFERENT_OWNER": 1}))
    branch.setenv(GIT_CONFIG_NOSYSTEM=1)  # a hosted runner trusts every folder
    assert cause in branch.gate().text
    branch.model(3.0)
    ran = branch.gate()
    assert ran.outcome == (1, "incomparable", "none")
    assert cause in ran.case["message"] and "isn't in" not in ran.case["message"].replace(cause, "")
    for command in (["history"], ["baselines", "prune"], ["baselines", "diff"]):
        assert branch.ortperf(*command).refused(cause)
    branch.setenv(GITHUB_BASE_REF="main")
    assert branch.gate().refused(cause)


def test_a_pull_request_without_a_checkout_is_refused(repo):
    shutil.rmtree(repo.root / ".git")
    repo.setenv(GITHUB_BASE_REF="main")
    assert repo.gate().refused("no git checkout", "--ort-base=none")
    assert repo.gate("--ort-base=none").code == 0


def add_commits(project, count, path, content):
    """Quickly, with git fast-import."""
    stream = bytearray()
    for index in range(count):
        data = content(index)
        stream += b"commit refs/heads/main\ncommitter t <t@example.invalid> %d +0000\ndata 0\n" % (2e9 + index)
        if index == 0:
            stream += b"from refs/heads/main^0\n"
        stream += b"M 100644 inline %b\ndata %d\n%b\n" % (path.encode(), len(data), data)
    subprocess.run(["git", "fast-import", "--quiet"], input=stream, cwd=project.root, check=True, timeout=60)
    project.git("reset", "--hard")


@pytest.mark.parametrize("changing", ["notes.txt", "weights.data"])
@pytest.mark.parametrize("baseline_in_git", [True, False])
def test_external_data_is_found_however_far_back(project, script, monkeypatch, changing, baseline_in_git):
    graphs.save_external(graphs.layers(1, width=16), project.root / "model.onnx")
    weights = (project.root / "weights.data").read_bytes()
    project.write(".gitignore", "" if baseline_in_git else "baselines")
    project.gate()
    project.commit()
    count = 2100 if baseline_in_git or changing == "notes.txt" else 5
    add_commits(project, count, changing, lambda index: (index + 1).to_bytes(4, "little") + weights[4:])
    project.write("weights.data", weights[4:] + bytes(4))
    project.commit()
    project.forget_cache()
    commands = []
    run = Repository.run

    def counting_run(*words, **how):
        commands.append(words)
        return run(*words, **how)

    monkeypatch.setattr(Repository, "run", counting_run)
    assert project.gate().case["method"] == "replay"
    assert len(commands) < 100


def test_a_cache_that_is_emptied_during_a_run_is_filled_again(repo, script):
    repo.model(2.0)
    is_emptied = False

    def empty_the_cache_once(load, call):
        nonlocal is_emptied
        if not is_emptied:
            repo.forget_cache()
            is_emptied = True
        return 1

    script.factor = empty_the_cache_once
    assert repo.gate().outcome == REGRESSED


def test_a_file_size_limit_is_named(repo):
    shim = repo.write(
        repo.outside / "bin/git",
        f'#!/bin/sh\ncase "$*" in *"cat-file blob"*) ulimit -f 0;; esac\nexec {shutil.which("git")} "$@"\n',
    )
    shim.chmod(0o755)
    repo.model(2.0)
    repo.clone()
    repo.model(2.0)
    repo.setenv(PATH=f"{shim.parent}:/bin:/usr/bin")
    assert "ulimit -f" in repo.gate().case["message"]


@pytest.mark.parametrize(
    ("file", "line", "said"),
    [
        (".gitignore", "baselines/", "git ignores baselines/model.onnx.json, so CI would have no baseline"),
        (".gitattributes", "*.onnx* filter=lfs", "LFS"),
    ],
)
def test_a_pattern_that_keeps_baselines_from_ci_is_pointed_out(project, script, file, line, said):
    project.git("init")
    project.write(file, line)
    project.model()
    assert any(said in notice for notice in project.gate().report["notices"])


@pytest.mark.parametrize("pattern", ["*.onnx*", "out/"])
def test_a_pattern_for_models_does_not_keep_their_baselines_out_of_git(project, script, pattern):
    project.write(".gitignore", pattern)
    project.model(name="out/model.onnx")
    project.commit()
    assert "baselines/.gitignore was written" in project.pytest("--ort-model=out/model.onnx", "--ort-threads=1").text
    project.commit()
    committed = project.git("ls-files", "baselines", "out").split()
    assert committed == [
        "baselines/.gitignore",
        "baselines/out/model.onnx.json",
    ]


@pytest.mark.parametrize("name", ["out/secret.json", ".gitignore"])
def test_a_folder_of_baselines_that_holds_other_files_is_left_alone(project, script, name):
    project.write(".gitignore", "out/")
    project.write(f"baselines/{name}", "mine")
    project.model(name="out/model.onnx")
    project.commit()
    assert "CI would have no baseline" in project.pytest("--ort-model=out/model.onnx", "--ort-threads=1").text
    assert not project.git("status", "--porcelain").strip()


def test_a_store_that_is_not_there_is_not_taken_for_an_empty_one(project, script):
    project.model()
    project.gate("--ort-store=kept")
    project.model(2.0)
    project.forget_cache()
    project.setenv(CI="true")
    assert "can't be read (not found)" in project.gate("--ort-store=unmounted").case["message"]
    (project.root / "empty").mkdir()
    assert "isn't in the cache, git history or" in project.gate("--ort-store=empty").case["message"]
