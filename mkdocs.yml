site_name: lightning-noisy
site_description: Train on partly wrong labels with PyTorch Lightning.
strict: true
use_directory_urls: false  # So that the built site can be read from disk; only search needs a server.
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false  # It would come from a CDN.
  navigation_depth: 2
extra_css: [api/style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/api/docstrings.py]
            allow_inspection: false  # The source is read, not imported.
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: false
            show_bases: false
            show_source: false
            show_root_heading: true
            show_root_full_path: false

nav:
  - index.md
  - Guides:
      - guides/photographs.md
      - guides/text.md
      - guides/pictures.md
      - guides/tags.md
      - guides/positions.md
      - guides/annotators.md
      - guides/check.md
      - guides/trained.md
      - guides/test-set.md
      - guides/cleaned.md
      - guides/cluster.md
  - Using it:
      - which-method.md
      - your-module.md
      - command-line.md
      - pretrained.md
      - inputs.md
      - labelling-tools.md
      - audit.md
      - review.md
      - crowds.md
      - positions.md
      - own-loop.md
      - cluster.md
      - checkpoints.md
      - recipes.md
  - Methods:
      - All methods: methods/index.md
      - methods/robust-training.md
      - methods/fine-tuning.md
      - methods/robust-losses.md
      - methods/elr.md
      - methods/elr-plus.md
      - methods/sop.md
      - methods/joint-optimization.md
      - methods/selfie.md
      - methods/pes.md
      - methods/pes-semi.md
      - methods/self-paced.md
      - methods/mentornet.md
      - methods/decoupling.md
      - methods/co-teaching.md
      - methods/co-teaching-plus.md
      - methods/jocor.md
      - methods/dividemix.md
      - methods/promix.md
      - methods/loss-correction.md
      - methods/dual-t.md
      - methods/t-revision.md
      - methods/ptd.md
      - methods/volminnet.md
      - methods/binary.md
      - methods/multi-label.md
  - Studying noise:
      - noise.md
      - transition.md
      - theory.md
      - references.md
  - Benchmarks:
      - Conclusions: benchmarks.md
      - benchmarks/training.md
      - benchmarks/audit.md
      - benchmarks/passes.md
      - benchmarks/checks.md
      - benchmarks/copies.md
      - benchmarks/cleaning.md
      - benchmarks/crowds.md
      - benchmarks/positions.md
      - benchmarks/run.md
      - benchmarks/leaks.md
      - benchmarks/methods.md
      - benchmarks/cost.md
      - benchmarks/protocol.md
  - Extending it:
      - extending.md
      - architecture.md
  - API:
      - api/callbacks.md
      - api/modules.md
      - api/audit.md
      - api/extending.md
      - api/parts.md
      - api/tasks.md
      - api/workflow.md
      - api/data.md
      - api/networks.md
      - api/losses.md
      - api/selection.md
      - api/estimation.md
      - api/noise.md
      - api/metrics.md
      - api/theory.md
      - api/testing.md
