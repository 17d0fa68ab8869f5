# The optional Rust extension. Without cargo these targets say so and succeed.

# The stable ABI needs no interpreter at build time, so every environment shares one build.
NATIVE_CARGO = PYO3_NO_PYTHON=1 cargo
NATIVE_MANIFEST = --manifest-path native/Cargo.toml
NATIVE_BUILT = native/target/release/lib_native.so
NATIVE_MODULE = kvcached/_native.abi3.so

.PHONY: native native-lint

ifeq ($(shell cargo --version 2>/dev/null),)
native native-lint:
	@echo "$@: skipped, because cargo is not installed"
else
# The module is replaced by a rename: writing over it would crash processes that have it loaded.
native: ## Build the Rust extension into the source tree
	$(NATIVE_CARGO) rustc $(NATIVE_MANIFEST) --locked --release --lib --crate-type cdylib \
		--target-dir native/target
	@cmp -s $(NATIVE_BUILT) $(NATIVE_MODULE) \
		|| { cp $(NATIVE_BUILT) kvcached/_new$$$$.so && mv kvcached/_new$$$$.so $(NATIVE_MODULE); }

native-lint: ## Check the Rust code with rustfmt and clippy
	cargo fmt $(NATIVE_MANIFEST) --check
	$(NATIVE_CARGO) clippy $(NATIVE_MANIFEST) --locked --release -- -D warnings
endif
