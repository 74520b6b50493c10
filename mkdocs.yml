# pip install ".[docs]" && mkdocs serve
site_name: streampca
theme: readthedocs
hooks: [scripts/site_pages.py]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            heading_level: 3
            separate_signature: true
            show_overloads: false
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Recipes: recipes.md
  - Inputs and outputs: inputs.md
  - Tables: tables.md
  - Genomes and cells: biology.md
  - What to analyse: options.md
  - Which modes are real: significance.md
  - New data: projection.md
  - Other analyses: analyses.md
  - The method: method.md
  - Solvers: solvers.md
  - Running at scale: scale.md
  - Migrating: migrating.md
  - Python API: api.md
  - Reference: reference.md
  - Performance: performance.md
  - Architecture: architecture.md
  - Changelog: changelog.md
