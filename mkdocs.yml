site_name: horovod-spark-ext
site_description: Train Keras, Lightning and PyTorch models on Spark DataFrames
site_dir: build/site
strict: true
exclude_docs: hooks/
not_in_nav: repository/
hooks: [docs/hooks/reference.py, docs/hooks/repository.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # The theme's fonts would come from Google. A repo_url would make each page ask its host for statistics.
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - navigation.top
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search:
      # A dot parts words, so that a search for a name finds it at the end of its import path.
      separator: '[\s\-,:!=\[\]()"`/.]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Some functions describe the keywords that they take as **options.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            extensions: [docs/hooks/docstrings.py]
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - start/install.md
      - Tutorial: start/tutorial.md
      - start/estimators.md
  - Recipes:
      - recipes/table.md
      - recipes/text.md
      - recipes/lora.md
      - recipes/recommender.md
      - recipes/sequences.md
      - recipes/images.md
      - recipes/loader.md
      - recipes/own-loop.md
      - recipes/large-model.md
      - recipes/preemptible.md
      - recipes/retraining.md
      - recipes/serving.md
      - recipes/from-horovod.md
      - recipes/from-petastorm.md
      - recipes/from-torchdistributor.md
  - Concepts:
      - concepts/fit.md
      - concepts/promises.md
      - concepts/frameworks.md
      - concepts/models.md
      - concepts/columns.md
      - concepts/cache.md
      - concepts/stores.md
      - concepts/failures.md
      - concepts/clusters.md
      - concepts/gpus.md
      - concepts/trust.md
      - concepts/progress.md
      - concepts/troubleshooting.md
      - concepts/glossary.md
  - Reference:
      - reference/parameters.md
      - reference/estimators.md
      - reference/models.md
      - reference/networks.md
      - reference/own-loop.md
      - reference/stores.md
      - reference/backends.md
      - reference/data.md
      - reference/loaders.md
      - reference/petastorm.md
      - reference/command-line.md
  - Project:
      - benchmarks.md
      - Changelog: repository/CHANGELOG.md
      - contributing.md
      - contributing/testing.md
      - contributing/formats.md
      - contributing/row-order.md
      - contributing/launch.md
