site_name: batchflow_lite
theme:
  name: mkdocs
  color_mode: auto
  highlightjs: false
markdown_extensions: [tables, fenced_code]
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
  - Home: index.md
  - Data: [data.md, tables.md, series.md, text.md, large_data.md, images.md, samplers.md]
  - Pipelines: [pipelines.md, parallel.md, fusion.md, notebooks.md]
  - Models: [models.md, own_steps.md, pytorch.md, architectures.md, training.md, callbacks.md, metrics.md, saving.md, serving.md]
  - More runs: [command.md, kurfile.md, research.md, scaling.md]
  - Reference: [api.md, benchmarks.md, formats.md, limits.md, migrating.md, architecture.md]
