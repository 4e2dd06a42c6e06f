"""Fuzzing. Each `fuzz_NAME.py` here is a target, and holds:

- `case(pick, folder)`, which draws an input from the `random.Random`, checks what is made of it,
  and returns a word for the outcome. Any exception is a finding. `folder` is the run's own.
- `SHORT`, the number of cases in the short run.
- `OUTCOMES`, the words that a run must see, lest it only ever try the first check.
- `USES_C`, which says whether to run under the sanitizers.

A case depends on its number alone, so the number reproduces a finding.

For `--libfuzzer`, a target also holds `example(pick)`, which gives bytes to start from, and
`check(data)`, which takes any bytes.
"""
