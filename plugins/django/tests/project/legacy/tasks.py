raise ImportError("this app needs a package that is not installed")
