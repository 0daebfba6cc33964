"""Development tools, which `./dev` runs. No package ships them."""
