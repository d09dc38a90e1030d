RELEASE := target/release

.PHONY: build demo test lint bench prerequisites test-prerequisites

# The programs and both C libraries.
build: prerequisites
	cargo build --locked --release --workspace
	ln -sf libxceclient.so $(RELEASE)/libxceclient.so.0

demo: build
	$(RELEASE)/xced -- sh examples/demo.sh
	$(RELEASE)/xced -- sh examples/demo-flow.sh target/demo-report.html

test: test-prerequisites
	cargo test --locked --workspace --no-fail-fast

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

bench: prerequisites target/snakemake/bin/snakemake
	cargo bench --locked --bench cluster --bench controllers --bench scheduler

# What the workflow benchmarks compare with.
target/snakemake/bin/snakemake:
	@.ci/need python3
	python3 -m venv target/snakemake
	target/snakemake/bin/pip install --quiet snakemake

prerequisites:
	@.ci/need cargo cc

test-prerequisites:
	@.ci/need-apptainer
	@.ci/need busybox cargo cc c++ ip nft nsenter readelf script taskset valgrind
