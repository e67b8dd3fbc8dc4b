site_name: mxfp
site_description: MX and fp8 quantization and matrix multiplication for JAX
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, mxfp, rope, attention]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme: readthedocs

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["docs/hooks.py:FenceExamples"]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Train:
      - training.md
      - experts.md
      - sharding.md
      - stacks.md
  - Fine-tune:
      - finetuning.md
  - Quantize and export:
      - weights.md
      - calibration.md
      - hub.md
      - checkpoints.md
  - Serve:
      - generation.md
      - attention.md
      - caches.md
      - sparse.md
      - rope.md
  - Compare:
      - comparing.md
      - performance.md
      - operations.md
      - qwix.md
  - Look up:
      - formats.md
      - dot.md
      - backends.md
      - api.md
      - changelog.md
      - mxfp: reference/mxfp.md
      - mxfp.attention: reference/mxfp.attention.md
      - mxfp.optim: reference/mxfp.optim.md
      - mxfp.rope: reference/mxfp.rope.md
  - Contribute:
      - architecture.md
      - development.md
