# The lab, and so demo, test, test-long and bench, need Linux and root.
export CGO_ENABLED := 0

# `make lint` runs vet, which here would read every dependency twice more.
E2E := go test -vet=off -count=1 -parallel 3 -v
SEED ?= 1
FUZZTIME ?= 30s
HELM ?= $(shell command -v helm)

.PHONY: build image release demo demo-octavia test test-fast test-unit test-e2e test-long test-long-sim test-long-lab test-long-networks test-variant bench soak plot fuzz lab lab-down lab-tools bin/lab lint vulncheck generate

build:
	go build -tags grpcnotrace -o bin/evenkeel ./cmd/evenkeel
	ln -sf evenkeel bin/kubectl-evenkeel
	ln -sf evenkeel bin/kubectl_complete-evenkeel

image:
	go run ./tools/image -o dist/evenkeel.tar

# VERSION, IMAGE and OUT are optional. Without helm, it takes the lab's.
release: $(if $(HELM),,bin/lab)
	go run ./tools/release -version '$(VERSION)' -image '$(IMAGE)' -o '$(OUT)' -helm "$(or $(HELM),$$(bin/lab tools)/helm)"

demo:
	go build -o bin/demo ./test/demo
	bin/demo

demo-octavia:
	go build -o bin/demo ./test/demo
	bin/demo -octavia

test: test-unit test-e2e

# The tests that need nothing but Go: no root, and no download.
test-fast:
	go test -vet=off ./...

# Those again under the race detector, and the ones that need namespaces or a real API server.
# The detector makes the stories take minutes, so they meet it in test-long-sim.
RACE := CGO_ENABLED=1 go test -vet=off -race -gcflags=all=-dwarf=false
test-unit: lab-tools
	$(RACE) -tags privileged $$(go list -tags privileged ./... | grep -v /test/stories)
	go test -vet=off ./test/stories

test-e2e:
	$(E2E) -timeout 10m -tags e2e ./test/proxy
	$(E2E) -timeout 15m -tags e2e ./test/e2e

# The parts share one lab, so they run in turn even under -j.
LONG_PARTS := sim lab crds slices e2e soak ha nodes single traffic balancer networks octavia tools release
test-long:
	$(MAKE) -j1 $(LONG_PARTS:%=test-long-%) test-variant test-kernel

test-long-sim:
	go test -vet=off -count=1 -timeout 30m -tags long ./test/sim
	go test -vet=off -count=1 -tags long -run LongStories ./test/stories
	$(RACE) -count=1 ./test/stories

test-long-lab: lab-tools
	go test -count=1 -timeout 15m -tags long ./test/lab

# The tag adds tests to the package. This leaves out the others, which `make test` runs.
# The package itself limits how many run at once, by how busy they are.
E2E_LONG_TESTS = $(shell grep -l '^//go:build.*long' test/e2e/*_test.go | xargs grep -ho '^func Test[[:alnum:]]*' | cut -d' ' -f2 | paste -sd'|' -)
test-long-e2e: lab-tools
	$(E2E) -parallel 64 -timeout 60m -tags e2e,long -run '^($(E2E_LONG_TESTS))$$' ./test/e2e

LONG_TIMEOUT := 60m
test-long-tools test-long-traffic: LONG_TIMEOUT := 30m
test-long-%: lab-tools
	$(E2E) -timeout $(LONG_TIMEOUT) -tags e2e,long ./test/$*

# Each pod network has a lab of its own, and the tests whose names begin with it.
NETWORK_TESTS = $(E2E) -timeout 15m -tags e2e,long ./test/networks -run
test-long-networks: lab-tools
	EVENKEEL_LAB_NETWORK=vxlan $(NETWORK_TESTS) '^Test(EveryNetwork|VXLAN)'
	EVENKEEL_LAB_NETWORK=bpf $(NETWORK_TESTS) '^Test(EveryNetwork|BPF)'
	EVENKEEL_LAB_NETWORK=bpf-services $(NETWORK_TESTS) '^Test(EveryNetwork|ServicesInBPF)'

# This checks the stand-ins, not the product: the first release must fail on them as it did on Cilium.
.PHONY: test-stand-ins
test-stand-ins: lab-tools
	EVENKEEL_LAB_NETWORK=bpf $(NETWORK_TESTS) '^TestFirstRelease.*OnBPF'
	EVENKEEL_LAB_NETWORK=bpf-services $(NETWORK_TESTS) '^TestFirstRelease.*OnServicesInBPF'

# The oldest Kubernetes that the chart accepts, and pods behind an overlay.
test-variant:
	EVENKEEL_LAB_KUBERNETES=1.30.3 EVENKEEL_LAB_NETWORK=vxlan $(E2E) -timeout 25m -tags e2e ./test/e2e

# The kernel's tests and a lab of one node, on Debian 12's kernel in QEMU.
.PHONY: test-kernel
test-kernel:
	$(E2E) -timeout 30m -tags long ./test/kernel

bench:
	go test -count=1 -tags privileged -run '^$$' -bench KeepAlive -benchtime 300x ./internal/datapath/goodbye
	go test -count=1 -tags privileged -run '^$$' -bench Watch -benchtime 20x ./internal/datapath/goodbye
	go test -count=1 -tags privileged -run '^$$' -bench Counting -benchtime 200x ./internal/datapath/nft
	go test -count=1 -tags privileged -run '^$$' -bench FirstHop ./internal/datapath/tunnel
	go test -count=1 -timeout 90m -tags e2e -run '^$$' -bench . -skip Rollout -benchtime 10x ./test/bench
	go test -count=1 -timeout 90m -tags e2e -run '^$$' -bench Rollout -benchtime 5x ./test/bench
	go test -count=1 -timeout 90m -tags e2e -run '^$$' -bench . -benchtime 1x ./test/proxy
	go test -count=1 -timeout 90m -tags e2e -run '^$$' -bench . -benchtime 1x ./test/scale
	go test -count=1 -tags privileged -run '^$$' -bench . -benchtime 10x ./internal/datapath/conntrack
	go test -count=1 -timeout 90m -tags e2e,long -run '^$$' -bench . -benchtime 20x ./test/ha
	go test -count=1 -timeout 90m -tags e2e,long -run '^$$' -bench . -benchtime 1x ./test/octavia

soak:
	$(E2E) -timeout 90m -tags e2e ./test/soak -seed $(SEED) -octavia -announcers 3 -rate 200 -faults 10 -planned 12m -steady 3m -connections 1000000

plot:
	gnuplot tools/plot/proxy.gp

fuzz:
	@set -e; grep -rE --include='*_test.go' -o '^func Fuzz\w+' internal | while IFS=': ' read -r file _ target; do \
		echo "$$target"; go test -tags privileged -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) "./$${file%/*}"; \
	done

lab: bin/lab
	bin/lab up

lab-down: bin/lab
	bin/lab down

lab-tools: bin/lab
	bin/lab tools

bin/lab:
	go build -o $@ ./test/lab/cmd/lab

# The linter's cache names files by their whole paths, so checkouts must not share it.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/bin/lint-cache
lint:
	go vet -tags privileged,e2e,long ./...
	golangci-lint run
	cd test/conformance && go vet ./... && golangci-lint run
	set -e; for dir in test/openstack/python test/traffic/programs; do \
		(cd $$dir && ruff check --no-cache . && ruff format --no-cache --check . && mypy --cache-dir=/dev/null .); \
	done

# It needs govulncheck, and a way to its database.
vulncheck:
	govulncheck -tags grpcnotrace ./cmd/...

# The objects are committed, so that a build needs only Go. This needs clang, llvm-strip and libbpf's headers.
CLANG ?= clang-16
BPF2GO = go run github.com/cilium/ebpf/cmd/bpf2go -cc $(CLANG) -target bpfel -output-stem zz_generated
BPF_FLAGS = -mcpu=v3 -fno-strict-aliasing -Wall -Werror -I/usr/include/$$(uname -m)-linux-gnu
.PHONY: generate-bpf
generate-bpf:
	cd internal/datapath/goodbye && $(BPF2GO) -go-package goodbye bpf bpf/goodbye.c -- $(BPF_FLAGS)
	cd internal/datapath/overtake && $(BPF2GO) -go-package overtake bpf bpf/overtake.c -- $(BPF_FLAGS)
	cd test/lab/internal/podnetwork && $(BPF2GO) -go-package main -type end bpf bpf/podnetwork.c -- $(BPF_FLAGS)

generate:
	go run ./tools/generate
	go test ./cmd/evenkeel -run GeneratedPages -update
