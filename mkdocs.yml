site_name: batchflow_lite
use_directory_urls: false # so that the site also opens from its files
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [assets/manual.css]
markdown_extensions:
  - tables
  - fenced_code
  - md_in_html
  - codehilite: {guess_lang: false, noclasses: true}
validation: {anchors: warn}
hooks: [docs/hooks/tutorials.py]
exclude_docs: hooks/
extra:
  run_tutorials: !ENV [RUN_TUTORIALS, true]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Getting started:
      - Introduction: index.md
      - from_keras.md
      - from_pytorch.md
  - Tutorials:
      - tutorials/01_three_regressions.md
      - tutorials/02_fitting_a_line.md
      - tutorials/03_two_moons.md
      - tutorials/04_a_table_to_one_file.md
      - tutorials/05_a_cnn_with_augmentation.md
      - tutorials/06_a_model_from_a_file.md
      - tutorials/07_actions_and_shared_models.md
      - tutorials/08_a_sweep.md
      - tutorials/09_classifying_text.md
      - tutorials/10_forecasting_a_series.md
  - Guides:
      - tables.md
      - images.md
      - series.md
      - text.md
      - large_data.md
      - models.md
      - own_steps.md
      - pytorch.md
      - architectures.md
      - training.md
      - callbacks.md
      - metrics.md
      - saving.md
      - serving.md
      - research.md
      - scaling.md
      - command.md
  - Concepts:
      - data.md
      - pipelines.md
      - fusion.md
      - parallel.md
      - samplers.md
      - notebooks.md
  - Reference:
      - api.md
      - benchmarks.md
      - kurfile.md
      - formats.md
      - limits.md
      - migrating.md
      - architecture.md
