PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := $(wildcard $(addprefix sut/engine/kernels/cpu/,*.cpp *.h isa/*.* isa/*/*))

.PHONY: run install lint test tools test-all

run: install
	$(BIN)/sut run --device cpu --dtype int8
	$(BIN)/sut run --device cpu --dtype int8 --accuracy --samples 64

install: $(VENV)/installed

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# torch comes first and alone, so that no other package's range chooses another build of it.
$(VENV)/dependencies: requirements-dev.txt | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet $$(grep '^torch==' $<)
	$(BIN)/pip install --quiet --requirement $<
	touch $@

$(VENV)/installed: $(VENV)/dependencies pyproject.toml setup.py $(KERNELS)
	@echo "Building the kernels ..."
	@# The build is allowed to fail, so older kernels must not stand in for it.
	rm -f sut/engine/kernels/cpu/_native*.so
	PATH="/usr/lib/ccache:$$PATH" $(BIN)/pip install --verbose --no-build-isolation --editable . > $(VENV)/build.log 2>&1 \
		|| { cat $(VENV)/build.log; exit 1; }
	@# pip leaves this out of an editable install, and every run starts another Python.
	$(BIN)/python -m compileall -q accuracy qsl sut
	@# Without kernels there is no stamp, so the next make tries again.
	@if $(BIN)/python -c 'import sut.engine.kernels.cpu._native' 2>/dev/null; then touch $@; \
	else grep -E 'error|failed' $(VENV)/build.log; echo "The C++ kernels were not built: see $(VENV)/build.log."; fi

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

test: lint
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal --durations=30

# It keeps each compiled file by a hash of its sources, for the install and for the slow tests' builds.
$(VENV)/ccache: | $(VENV)/pyvenv.cfg
	@[ $$(id -u) = 0 ] || sudo=sudo; \
	command -v ccache >/dev/null || { $$sudo apt-get update -qq && $$sudo apt-get install -qq --yes ccache; }
	touch $@

# What runs a model's programs. Debian's packages are installed only where a program is missing.
$(VENV)/languages: | $(VENV)/ccache
	@missing=$$(for pair in bwrap:bubblewrap g++:g++ php:php-cli ruby:ruby npm:npm; do \
		command -v $${pair%:*} >/dev/null || echo $${pair#*:}; done); \
	[ $$(id -u) = 0 ] || sudo=sudo; \
	[ -z "$$missing" ] || { $$sudo apt-get update -qq && $$sudo apt-get install -qq --yes $$missing; }
	npm install --silent --no-save --prefix $(VENV) typescript@5.4.5 lodash@4.17.21
	touch $@

# The AMX kernels must compile with both compilers.
$(VENV)/clang: | $(VENV)/languages
	@[ $$(id -u) = 0 ] || sudo=sudo; \
	command -v clang++ >/dev/null || { $$sudo apt-get update -qq && $$sudo apt-get install -qq --yes --no-install-recommends clang; }
	touch $@

# What runs the Arm kernels on x86: a cross compiler, QEMU, and Debian's arm64 Python, unpacked and not installed.
ARM_APT = apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::status=/dev/null \
	-o Dir::State=$(abspath $@.part/apt) -o Dir::Cache=$(abspath $@.part/apt) -o APT::Sandbox::User=$$(id -un)
ARM_ROOT := $(if $(shell [ $$(uname -m) = x86_64 ] && grep -sx ID=debian /etc/os-release),$(VENV)/arm64)

$(VENV)/arm64: | $(VENV)/clang
	@[ $$(id -u) = 0 ] || sudo=sudo; \
	{ command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64; } >/dev/null \
		|| { $$sudo apt-get update -qq && $$sudo apt-get install -qq --yes --no-install-recommends g++-aarch64-linux-gnu qemu-user; }
	mkdir -p $@.part/apt/lists/partial $@.part/apt/archives/partial
	$(ARM_APT) update
	$(ARM_APT) install --yes --download-only --no-install-recommends python3-numpy libpython3-dev libstdc++6
	for package in $@.part/apt/archives/*.deb; do dpkg --extract $$package $@.part || exit; done
	rm -r $@.part/apt
	mv $@.part $@

# Each waits for the one before it, since apt runs only once at a time.
tools: $(VENV)/ccache $(VENV)/languages $(VENV)/clang $(ARM_ROOT)

test-all: install tools
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup --durations=30 -m slow
