RELEASE := target/release

.PHONY: build demo test lint bench prerequisites test-prerequisites

# The programs and both C libraries.
build: prerequisites
	cargo build --locked --release --workspace
	ln -sf libxceclient.so $(RELEASE)/libxceclient.so.0

demo: build
	$(RELEASE)/xced -- sh examples/demo.sh

test: test-prerequisites
	cargo test --locked --workspace --no-fail-fast

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

bench: prerequisites
	cargo bench --locked --bench cluster --bench scheduler

prerequisites:
	@.ci/need cargo cc

test-prerequisites:
	@.ci/need cargo cc c++ readelf script taskset valgrind
