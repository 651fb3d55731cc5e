"""What a nightly job does around a build: reproducing, publishing, comparing and tidying."""
