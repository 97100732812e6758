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
  - Algorithms:
      - Choosing: algorithms.md
      - saerl: saerl.md
      - sac and dqn: sac-and-dqn.md
      - ppo and a3c: ppo-and-a3c.md
      - pe-saerl and ces: evolution.md
      - goal-search: meta-rl.md
  - Guides:
      - The functional interface: functional.md
      - Environments: environments.md
      - Studies and reports: studies.md
      - Accelerators and clusters: hardware.md
      - Deploying and filming: deploying.md
  - The papers:
      - PE-SAERL: pe-saerl.md
      - MAML and ESNPS: esnps.md
  - Results: results.md
  - A run's folder: runs.md
  - Reference: reference.md
  - Development: development.md
