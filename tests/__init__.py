"""Black-box tests of discjax. The folders mirror the package."""
