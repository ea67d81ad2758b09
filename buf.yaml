version: v2
modules:
  - path: proto
lint:
  use: [STANDARD, COMMENT_RPC, COMMENT_SERVICE]
  # Files lie under tensorloft/proto/ so that generated Python never shadows another package.
  except: [PACKAGE_DIRECTORY_MATCH]
  # These keep the names and numbers of the projects that they mirror.
  ignore:
    - proto/tensorloft/proto/determined
    - proto/tensorloft/proto/jax
breaking:
  use: [FILE]
