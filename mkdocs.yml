site_name: basinscope
theme:
  name: readthedocs
markdown_extensions:
  - tables
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Your model:
      - objective.md
      - checkpoints.md
      - pretrained-models.md
  - Verdicts:
      - inspect.md
      - compare.md
      - command-line.md
  - Measurements:
      - slices.md
      - curvature.md
      - basins.md
  - Training:
      - monitor.md
      - zero-start.md
      - learning-rate.md
      - runge-kutta.md
      - runge-kutta-cost.md
  - Results:
      - results.md
      - reports.md
      - other-tools.md
  - Speed and scale:
      - performance.md
      - adaptive.md
      - long-jobs.md
      - clusters.md
      - limits.md
  - Studies:
      - studies.md
      - study-optimizers.md
      - study-shortcuts.md
      - shortcuts.md
      - data-and-models.md
  - reference.md
  - development.md
