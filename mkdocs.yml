site_name: jaxsaerl
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - docs/reference.py
exclude_docs: |
  reference.py
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
nav:
  - Tutorial: index.md
  - Which algorithm: algorithms.md
  - Guides:
      - The functional interface: functional.md
      - Your environment: environments.md
      - Studies and reports: studies.md
      - Accelerators and clusters: hardware.md
      - Deploying and filming: deploying.md
      - Adapting to new tasks: meta-rl.md
  - The papers:
      - PE-SAERL: pe-saerl.md
      - ESNPS: esnps.md
  - Results: results.md
  - A run's folder: runs.md
  - Reference: reference.md
  - Development: development.md
