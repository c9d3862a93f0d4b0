# Everything is built under build/, laid out as it is installed. Another architecture (ARCH=arm64) goes to build/ARCH.
GO ?= go
PREFIX ?= /usr/local
HOST_OS := $(shell $(GO) env GOHOSTOS)
HOST_ARCH := $(shell $(GO) env GOHOSTARCH)
ARCH ?= $(HOST_ARCH)
OUT := build$(if $(filter $(HOST_ARCH),$(ARCH)),,/$(ARCH))
BUILD := CGO_ENABLED=0 $(GO) build
SHARE = $(DESTDIR)$(PREFIX)/share/kosa8
LINT_VERSION := v2.15.0
ACTIONLINT_VERSION := v1.7.12
LINT := build/tools/golangci-lint-$(LINT_VERSION)
PROGRAMS := kosa8 kosa8-cluster kosa8-guest kosa8-lab $(if $(filter linux,$(HOST_OS)),kosa8-full)
PLATFORMS := linux/amd64 linux/arm64 darwin/arm64
# macOS lets only a program with this entitlement run a VM. An ad hoc signature is enough.
SIGN = $(if $(filter darwin,$(HOST_OS)),codesign --force --sign - --entitlements packaging/entitlements.plist $1)
# The race detector needs cgo, and so a C compiler.
RACE = $(shell [ "$$(env -u CGO_ENABLED $(GO) env CGO_ENABLED)" = 1 ] && echo -race)

.PHONY: all build agent lab bundle image deps images checkkvm hypervisor
.PHONY: check fmt sdk lint-go lint-sdk lint-workflows test test-plain test-vm test-long test-compose test-compat test-arm64 test-old-host
.PHONY: test-cluster test-cluster-api bench-cluster soak fuzz bench demo lint vet install dist clean

# Without apt, MIRROR=URL names a Debian mirror for the guest's packages and the lab's kernel.
ifdef MIRROR
export KOSA8_MIRROR := $(MIRROR)
endif

ifeq ($(HOST_OS)$(KOSA8_MIRROR)$(BUNDLE_FLAGS),darwin)
all: build
	@echo "kosa8 also needs a guest bundle: run make MIRROR=URL, with the URL of a Debian mirror"
else
all: build bundle
endif

# Fewer timer ticks leave the lab more time for work: see docs/lab.md.
test-vm test-long test-compose test-cluster test-compat test-old-host soak bench bench-cluster: export KOSA8_LAB_SLOW_CLOCK ?= 4

# On Linux kosa8 is thin, so that it starts quickly, and hands what it lacks to kosa8-full.
build: agent lab
	GOARCH=$(ARCH) $(BUILD) -tags thin -ldflags='-s -w' -o $(OUT)/bin/ ./cmd/kosa8-cluster
ifeq ($(HOST_OS),linux)
	GOARCH=$(ARCH) $(BUILD) -o $(OUT)/bin/kosa8-full ./cmd/kosa8
	GOARCH=$(ARCH) $(BUILD) -tags thin -o $(OUT)/bin/ ./cmd/kosa8
else
	GOARCH=$(ARCH) $(BUILD) -o $(OUT)/bin/ ./cmd/kosa8
	$(call SIGN,$(OUT)/bin/kosa8)
endif

# Without a commit stamp, the bundle's digest changes only when the agent does.
agent:
	GOOS=linux GOARCH=$(ARCH) $(BUILD) -buildvcs=false -ldflags='-s -w' -o $(OUT)/bin/ ./cmd/kosa8-guest

# A lab for another architecture takes its init from beside this machine's kosa8-lab.
lab:
	$(BUILD) -ldflags='-s -w' -o build/bin/ ./cmd/kosa8-lab
ifneq ($(ARCH),$(HOST_ARCH))
	GOOS=linux GOARCH=$(ARCH) $(BUILD) -ldflags='-s -w' -o $(OUT)/bin/ ./cmd/kosa8-lab
	ln -sf ../$(ARCH)/bin/kosa8-lab build/bin/kosa8-lab-$(ARCH)
endif

# Set-up can add a package source, so a goal that includes it gets its bundle afterwards, also under -j.
bundle: | $(if $(filter demo bench soak,$(MAKECMDGOALS)),hypervisor) $(if $(filter test%,$(MAKECMDGOALS)),deps)

# To choose the packages yourself: BUNDLE_FLAGS='--kernel FILE_OR_URL --busybox FILE_OR_URL'.
bundle: agent
	CGO_ENABLED=0 $(GO) run ./internal/setup/mkbundle --arch $(ARCH) --agent $(OUT)/bin/kosa8-guest --out $(OUT)/share/kosa8/guest $(BUNDLE_FLAGS)

# The image of a cluster's pods, as an OCI layout: see docs/cluster.md.
image:
	GOOS=linux GOARCH=$(ARCH) $(BUILD) -o $(OUT)/tools/worker ./cmd/kosa8
	rm -rf $(OUT)/image
	CGO_ENABLED=0 $(GO) run ./internal/frontend/cluster/workerimage/mkimage $(OUT)/tools/worker $(ARCH) $(OUT)/image

# The Python wheel and the npm tarball, in build/sdk.
sdk:
	scripts/sdk build

deps:
	scripts/deps

images: deps
	scripts/test-images

checkkvm:
	$(BUILD) -o build/tools/ ./internal/dev/vmtest/checkkvm

# Gets the lab ready, unless this machine's KVM can run Linux.
hypervisor: checkkvm lab
ifeq ($(HOST_OS),linux)
	@build/tools/checkkvm >/dev/null || { scripts/deps lab && build/bin/kosa8-lab prepare; }
endif

# The quick tier: no VM, no real image and no race detector. The tests in test/ build whole programs, so they wait too.
check:
	CGO_ENABLED=0 $(GO) test -short $$($(GO) list ./... | grep -v /test/)

# The lab keeps one core busy, so the plain tests run beside it.
test: deps
	$(MAKE) --no-print-directory -k -j2 test-vm test-plain
	$(MAKE) --no-print-directory test-compat

test-plain: images
	CGO_ENABLED=$(if $(RACE),1,0) nice $(GO) test $(RACE) -timeout 30m ./...

# The first two start labs of their own. They need no images, which test-plain makes meanwhile.
test-vm: build bundle checkkvm
	build/bin/kosa8-lab prepare
	CGO_ENABLED=0 $(GO) test -tags vm -count=1 -run '^TestLab' ./cmd/kosa8-lab
	CGO_ENABLED=0 $(GO) test -tags vm -count=1 -timeout 20m ./test/e2e
	$(MAKE) --no-print-directory images
	$(if $(filter amd64,$(HOST_ARCH)),scripts/test-vm TestVMBare)
	CGO_ENABLED=0 $(GO) test -tags vm -count=1 -timeout 20m -skip '^TestLong' ./test/job
	SKIP='^TestVM(Bare|Concurrent|Long)' scripts/test-vm TestVM
	RACE=$(RACE) scripts/test-vm TestVMConcurrent
	KOSA8_BUNDLE="$(CURDIR)/build/share/kosa8/guest" scripts/test-vm Example_inVM

# Debian 12 has only the old Compose, so this one comes from conda-forge. A later one needs a later Docker.
build/tools/docker-compose:
	@command -v micromamba >/dev/null || { echo "install micromamba, or put Compose 2 at $@" >&2; exit 1; }
	micromamba create -q -y -p "$(CURDIR)/$@.env" -c conda-forge docker-compose=2.39.2
	cp -L $@.env/bin/docker-compose $@ && rm -rf $@.env

test-compose: build bundle hypervisor images build/tools/docker-compose
	scripts/test-vm TestVMLongCompose

test-long: build bundle hypervisor images build/tools/docker-compose
	CGO_ENABLED=0 $(GO) test -tags vm -count=1 -timeout 1h -run '^TestLong' ./test/job
	TIMEOUT=1h scripts/test-vm TestVMLong

build/tools/kubernetes build/tools/node:
	scripts/cluster-tools $(@F)

# Our objects and our role, against a real control plane that has no node.
test-cluster-api: build/tools/kubernetes
	CGO_ENABLED=0 $(GO) test -tags vm -count=1 ./internal/frontend/cluster/kube

CLUSTER := build bundle images image build/tools/kubernetes build/tools/node

# A real Kubernetes, whose node is always in the lab: see docs/cluster.md.
test-cluster: test-cluster-api $(CLUSTER)
	scripts/deps lab && build/bin/kosa8-lab prepare
	CGO_ENABLED=0 $(GO) test -tags vm -v -count=1 -timeout 2h ./test/cluster

bench-cluster: $(CLUSTER)
	scripts/deps lab && build/bin/kosa8-lab prepare
	CGO_ENABLED=0 $(GO) test -tags vm -v -timeout 1h -bench . -benchtime 1x ./bench/cluster

# Against the last release: see docs/compatibility.md.
test-compat: build bundle hypervisor
	CGO_ENABLED=0 $(GO) test -tags vm -count=1 -timeout 30m ./test/compat

test-arm64: deps bundle checkkvm
	$(MAKE) --no-print-directory ARCH=arm64 lab bundle
	CGO_ENABLED=0 $(GO) test -tags vm -count=1 -run '^TestArm64Lab' ./cmd/kosa8-lab
	GOARCH=arm64 SKIP=^TestVMWithFileMemory scripts/test-vm TestVM ./hvf ./kvm ./vmm
	GOARCH=arm64 scripts/test-vm TestVMArm64 ./sandbox

# Debian 12's own kernel is 6.1.
test-old-host: export KOSA8_LAB_KERNEL ?= linux-image-$(HOST_ARCH)
test-old-host: build bundle hypervisor images build/tools/docker-compose
	TIMEOUT=1h scripts/test-vm TestVM

soak: build bundle hypervisor
	KOSA8_SOAK=1 TIMEOUT=6h scripts/test-vm 'TestVM.*Soak'

fuzz:
	scripts/fuzz

# The rival that bench compares with, in its makers' build.
MICROSANDBOX := @superradcompany/microsandbox-linux-x64-gnu@0.6.18
build/tools/microsandbox: | deps
	rm -rf $@.part && mkdir -p $@.part
	cd $@.part && tar -xzf "$$(npm pack --silent $(MICROSANDBOX))" --strip-components=1 && chmod +x bin/msb
	mv $@.part $@

bench: $(if $(and $(filter linux,$(HOST_OS)),$(shell command -v micromamba)),build/tools/docker-compose)
bench: build bundle hypervisor images $(if $(filter linux/amd64,$(HOST_OS)/$(HOST_ARCH)),build/tools/microsandbox)
	$(BUILD) -o build/tools/ ./bench ./bench/empty
	GOOS=linux $(BUILD) -ldflags='-s -w' -o build/tools/ ./bench/workload
	$(call SIGN,build/tools/bench)
	PATH="$(CURDIR)/build/bin:$$PATH" KOSA8_BUNDLE="$(CURDIR)/build/share/kosa8/guest" build/tools/bench $(BENCH_FLAGS)

demo: build bundle hypervisor
	scripts/demo

$(LINT):
	CGO_ENABLED=0 GOBIN="$(CURDIR)/build/tools" $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
	mv build/tools/golangci-lint $@

fmt: $(LINT)
	$(LINT) fmt

lint: lint-go lint-sdk lint-workflows

lint-workflows:
	CGO_ENABLED=0 $(GO) run github.com/rhysd/actionlint/cmd/actionlint@$(ACTIONLINT_VERSION) .github/workflows/*.yml

lint-sdk: sdk
	scripts/sdk lint

lint-go: $(LINT)
	for p in $(PLATFORMS); do CGO_ENABLED=0 GOOS=$${p%/*} GOARCH=$${p#*/} $(LINT) run ./... || exit; done
	CGO_ENABLED=0 $(LINT) run --build-tags thin --tests=false --disable unused ./internal/frontend/cli

vet:
	for p in $(PLATFORMS); do \
		export CGO_ENABLED=0 GOOS=$${p%/*} GOARCH=$${p#*/}; \
		$(GO) build ./... && $(GO) build -tags thin ./cmd/... && $(GO) vet -tags vm ./... || exit; \
	done

install: build bundle
	install -d "$(DESTDIR)$(PREFIX)/bin" "$(SHARE)/guest/licenses"
	install -m 755 $(addprefix $(OUT)/bin/,$(PROGRAMS)) "$(DESTDIR)$(PREFIX)/bin"
	install -m 644 LICENSE packaging/rbac.yaml "$(SHARE)"
	install -m 644 $(OUT)/share/kosa8/guest/licenses/* "$(SHARE)/guest/licenses"
	install -m 644 $(addprefix $(OUT)/share/kosa8/guest/,kernel initramfs builtin.tar bundle.json) "$(SHARE)/guest"

# Release archives and Debian packages: see docs/install.md.
dist:
	GO="$(GO)" scripts/dist

clean:
	rm -rf build dist
