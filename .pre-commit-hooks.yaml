# `require_serial`, because each run reads the whole project, whichever files it is given.
- id: nnx-codemod-check
  name: nnx-codemod (check)
  description: Show the NNX rewrite of the Linen classes in these files, and fail if there is one.
  entry: nnx-codemod --check --diff
  language: python
  types_or: [python, jupyter]
  require_serial: true
- id: nnx-codemod
  name: nnx-codemod
  description: Rewrite the Linen classes in these files as NNX, and fix their uses in the project.
  entry: nnx-codemod
  language: python
  types_or: [python, jupyter]
  require_serial: true
