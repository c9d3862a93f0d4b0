version: "2"
run:
  build-tags: [vm]
  timeout: 20m
linters:
  default: standard
  enable: [bodyclose, copyloopvar, errorlint, lll, misspell, nilerr, nolintlint, unconvert, usestdlibvars]
  settings:
    lll:
      line-length: 120
      tab-width: 4
  exclusions:
    # Close on a read path and writes to a terminal have no useful failure to report.
    presets: [std-error-handling]
formatters:
  enable: [gofmt, golines]
  settings:
    golines:
      max-len: 120
      tab-len: 4
      shorten-comments: true
      reformat-tags: false
