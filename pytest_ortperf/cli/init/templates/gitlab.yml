# The gate needs no token. Two masked CI/CD variables add to it, each a token with the scope api:
# - ORTPERF_GITLAB_TOKEN writes the comment. Every branch can read it, so give its account only the role Reporter.
# - ORTPERF_GITLAB_PUSH_TOKEN proposes new baselines, and needs the role Developer. Mark this variable as protected.
.ortperf:
  image: "@IMAGE@"
  stage: "@STAGE@"
  needs: []
  variables:
    GIT_DEPTH: "0" # old models and code come from history
    GIT_SUBMODULE_STRATEGY: recursive
    ORTPERF_CACHE: $CI_PROJECT_DIR/.ortperf-cache
    ORTPERF_FOLDER: "@FOLDER@"
  cache:
    key: ortperf
    paths: [.ortperf-cache]
    when: always
  before_script:
    # The runner checks the files out as another user, and Python's image has no git-lfs.
    - git config --global --add safe.directory "$CI_PROJECT_DIR"
    - if git grep -q filter=lfs -- '*.gitattributes' && ! git lfs version; then apt-get update -qq && apt-get install -y -qq git-lfs; fi
    - cd "$ORTPERF_FOLDER"
    - |
      @INSTALL@
      command -v ortperf || { echo "pytest-ortperf isn't installed. Add it to the project's requirements."; exit 1; }
  artifacts:
    when: always
    paths: [$ORTPERF_FOLDER/ortperf-report.*]
    reports:
      codequality: $ORTPERF_FOLDER/ortperf-report.quality.json

ortperf:
  extends: .ortperf
  rules:
    - if: @CONDITION@
  script:
    # Only a merge request's own pipeline names its target.
    - |
      if [ -z "$CI_MERGE_REQUEST_IID$CI_EXTERNAL_PULL_REQUEST_IID" ]; then
        git fetch --quiet origin "+refs/heads/$CI_DEFAULT_BRANCH:refs/remotes/origin/$CI_DEFAULT_BRANCH"
        base="origin/$CI_DEFAULT_BRANCH"
      fi
    - "pytest @ARGUMENTS@ ${base:+--ort-base=$base} --ort-changed --ort-json=ortperf-report.json --ort-html=ortperf-report.html --ort-codequality=ortperf-report.quality.json || status=$?"
    - ortperf comment ortperf-report.json
    - exit "${status:-0}"

# After each merge and in a scheduled pipeline, this fails if small slowdowns have added up since the baseline.
ortperf-drift:
  extends: .ortperf
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  script:
    # GitLab shows how a merge request's findings differ from this branch's. Any here would hide its own, or show as fixed.
    - echo '[]' > ortperf-report.quality.json
    - "pytest @ARGUMENTS@ --ort-drift=10% --ort-json=ortperf-report.json --ort-html=ortperf-report.html || status=$?"
    - |
      if [ -n "$ORTPERF_GITLAB_PUSH_TOKEN" ]; then
        ORTPERF_GITLAB_TOKEN="$ORTPERF_GITLAB_PUSH_TOKEN" ortperf baselines propose ortperf-report.json
      fi
    - exit "${status:-0}"
