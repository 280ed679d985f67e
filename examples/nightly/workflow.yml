# A GitHub Actions workflow, for .github/workflows/ in a repository that holds job.toml, and a requirements.txt
# that names gemmtune's git URL.
name: Nightly tuning

on:
  schedule:
    - cron: "0 2 * * *"
  workflow_dispatch:

concurrency: nightly-tuning

jobs:
  tune:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .venv && .venv/bin/pip install -r requirements.txt
      # The database must outlive the job, so it lies outside the checkout. A URL from a secret works too.
      - run: .venv/bin/gemmtune nightly job.toml --db "$HOME/gemmtune.db"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: tuning
          path: |
            table.json
            summary.json
            report.html
