PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
K8S := $(CURDIR)/.venv/k8s
KUBERAY := $(CURDIR)/.venv/kuberay
KUBERAY_MODULE := github.com/ray-project/kuberay/ray-operator@v1.7.3
CLIENTS := $(CURDIR)/.venv/clients
PEERS := $(CURDIR)/.venv/peers
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
DATA ?= support.jsonl mixed.jsonl
LLAMA_SERVER ?= $(if $(CONDA),$(PEERS)/conda/bin/llama-server)

.PHONY: install serve test test-slow test-gpu gpu-check test-k8s test-pods test-clients kuberay bench lint format

## Set up .venv.
install: .venv/.installed

## Serve mercury-mini on http://127.0.0.1:8000. More flags: make serve ARGS="--lite --port 9000"
serve: .venv/.installed
	@exec $(BIN)/mercury serve $(ARGS)

## Run the tests. A part of them: make test ARGS="-m 'not ray'"
test: .venv/.installed-dev
	$(PYTEST) -m 'not slow' $(ARGS)

## Run those that take minutes: whole Ray clusters, and the kernels of a GPU or an Arm processor, emulated.
test-slow: .venv/.installed-dev
	$(PYTEST) -m slow $(ARGS)

## Run the tests that need a CUDA device.
test-gpu: .venv/.installed-dev
	$(BIN)/python -m pytest --confcutdir tests/gpu tests/gpu $(ARGS)

## Test and time a GPU within 20 minutes, with no download, and write gpu-report.txt.
gpu-check: .venv/.installed-dev
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

## Test the chart under KubeRay's operator, the alerts, and failover on four Ray nodes. Needs micromamba, mamba or conda.
test-k8s: .venv/.installed-dev $(K8S)/bin/promtool kuberay
	PATH="$(K8S)/bin:$$PATH" $(BIN)/python -m pytest tests/k8s $(ARGS)

## Build the image and run the chart under a real kubelet. Needs root; docs/kubernetes.md lists the packages.
test-pods: .venv/.installed-dev $(K8S)/bin/kubelet kuberay
	PATH="$(K8S)/bin:$$PATH" $(BIN)/python -m tests.pods.run $(ARGS)

## Run the clients that are too large for CI against a server: two agents' SDKs, Codex and lm-eval. Needs npm.
test-clients: $(CLIENTS)/.installed
	CLIENTS=$(CLIENTS) $(BIN)/python -m pytest tests/clients $(ARGS)

## Race llama.cpp and OpenVINO: make bench DATA="a.jsonl b.jsonl" LLAMA_SERVER=/your/llama-server ARGS="--clients 1"
bench: $(DATA) $(LLAMA_SERVER) .venv/.installed-dev $(PEERS)/.installed $(PEERS)/openvino/.installed
	$(BIN)/python -m benchmarks.peers $(DATA) --llama-cpp-python $(PEERS)/pip/bin/python \
		--openvino $(PEERS)/openvino/bin/python $(addprefix --llama-server ,$(LLAMA_SERVER)) $(ARGS)

## Check style, types and the direction of imports.
lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/python k8s/schema.py > k8s/values.schema.json

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PIP) --editable .
	@touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP) --editable '.[dev]'
	@touch $@

$(CLIENTS)/.installed: .venv/.installed-dev
	$(PIP) --editable '.[clients]'
	npm install --prefix $(CLIENTS) --no-audit --no-fund --silent \
		ai@6.0.347 @ai-sdk/openai@3.0.141 @openai/codex@0.177.3 zod@4
	@touch $@

$(K8S)/bin/helm: | $(BIN)/pip
	$(if $(CONDA),,$(error micromamba, mamba or conda is needed to install helm and Kubernetes))
	$(CONDA) create --yes --quiet --prefix $(K8S) --override-channels --channel conda-forge \
		kubernetes-helm=4 kubernetes-server=1.34 kubernetes-client=1.34 etcd openssl

$(K8S)/bin/kubelet: | $(K8S)/bin/helm
	$(CONDA) install --yes --quiet --prefix $(K8S) --override-channels --channel conda-forge kubernetes-node=1.34

# conda-forge's Prometheus has no promtool, so unless there is one already it comes from Debian's.
$(K8S)/bin/promtool: | $(K8S)/bin/helm
	cd $(K8S) && if found=$$(command -v promtool); then ln -s "$$found" $@; else \
		apt-get download --quiet=2 prometheus && dpkg-deb --extract prometheus_*.deb debian && cp debian/usr/bin/promtool $@; fi

kuberay: $(KUBERAY)/config

# The module holds the operator's CRDs and its role too. A machine with no Go 1.26 gets conda-forge's.
$(KUBERAY)/config: export PATH := $(KUBERAY)/go/bin:$(PATH)
$(KUBERAY)/config:
	go list -f '{{context.ReleaseTags}}' runtime 2>/dev/null | grep -qw go1.26 || \
		$(or $(CONDA),micromamba) create --yes --quiet --prefix $(KUBERAY)/go --override-channels --channel conda-forge 'go-nocgo>=1.26'
	GOBIN=$(KUBERAY) go install $(KUBERAY_MODULE)
	cp -R "$$(go list -m -f '{{.Dir}}' $(KUBERAY_MODULE))/config" $@
	chmod -R u+w $@

%.jsonl:
	$(error There is no $@. DATA names the prompt files; docs/benchmarks/README.md says where ours are from)

$(PEERS)/.installed: | $(BIN)/pip
	@echo "Installing llama-cpp-python, which takes about ten minutes to compile."
	$(PYTHON) -m venv $(PEERS)/pip
	$(PEERS)/pip/bin/python -m pip install --quiet 'llama-cpp-python[server]==0.3.38'
	@touch $@

$(PEERS)/openvino/.installed: | $(BIN)/pip
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet openvino-genai 'optimum-intel[openvino]' fastapi uvicorn
	$(@D)/bin/opt_in_out --opt_out
	@touch $@

$(PEERS)/conda/bin/llama-server: | $(BIN)/pip
	$(CONDA) create --yes --quiet --prefix $(PEERS)/conda --override-channels --channel conda-forge 'llama.cpp=*=cpu*'
