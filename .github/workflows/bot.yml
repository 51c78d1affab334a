name: Bot

on:
  schedule:
    - cron: "17 */6 * * *"
  workflow_dispatch:
    inputs:
      model:
        description: A model id on the Hub. Leave it empty to watch now.
        type: string
      recipe:
        description: The recipe for that model
        type: string
        default: best-4bit
      dry_run:
        description: Do everything but push
        type: boolean
        default: false

permissions: {}

env:
  DRY_RUN: ${{ inputs.dry_run && 'yes' || '' }}

jobs:
  watch:
    name: Find jobs
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: write # for the ledger's branch
    outputs:
      jobs: ${{ steps.find.outputs.jobs }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.12"
      - run: .github/install
      - name: Find jobs
        id: find
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          GITHUB_TOKEN: ${{ github.token }}
          MODEL: ${{ inputs.model }}
          RECIPE: ${{ inputs.recipe }}
        run: |
          if [ -n "$MODEL" ]; then
            jobs=$(axquant-bot route --json --recipe="$RECIPE" -- "$MODEL")
          elif [ -n "$HF_TOKEN$DRY_RUN" ]; then
            jobs=$(axquant-bot watch --json ${DRY_RUN:+--dry-run})
          else
            echo "Set the secret HF_TOKEN to start publishing." >> "$GITHUB_STEP_SUMMARY"
            jobs="[]"
          fi
          echo "jobs=$jobs" >> "$GITHUB_OUTPUT"

  publish:
    name: ${{ matrix.job.repo }}
    needs: watch
    if: needs.watch.outputs.jobs != '[]'
    strategy:
      fail-fast: false
      matrix:
        job: ${{ fromJSON(needs.watch.outputs.jobs) }}
    runs-on: ${{ matrix.job.labels }}
    timeout-minutes: 1440 # as long as the ledger's token lives; a hosted runner stops after 360
    concurrency:
      group: publish-${{ matrix.job.repo }}
      cancel-in-progress: false
    permissions:
      contents: write # for the ledger's branch
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.12"
      - run: .github/install
      - name: Quantize, measure and publish
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          HF_HOME: ${{ runner.temp }}/huggingface # emptied after each job, so a self-hosted disk does not fill
          GITHUB_TOKEN: ${{ github.token }}
          MODEL: ${{ matrix.job.model }}
          COMMIT: ${{ matrix.job.commit }}
          RECIPE: ${{ matrix.job.recipe }}
          PAID: ${{ matrix.job.runner == 'paid' && 'yes' || '' }}
          BY_HAND: ${{ inputs.model }}
        run: >-
          axquant-bot run --revision="$COMMIT" --recipe="$RECIPE"
          ${PAID:+--paid} ${DRY_RUN:+--dry-run} ${BY_HAND:+--retry} -- "$MODEL"
