# Mooncake Store, LMCache and Valkey, in an environment that borrows torch from .venv-torch.

PEERS_VENV ?= .venv-peers
PEERS_READY := $(PEERS_VENV)/.ready
PEERS_PIP := $(PEERS_VENV)/bin/python -m pip install --quiet --disable-pip-version-check \
	--no-compile --no-warn-conflicts
PEERS_ARGS ?=

.PHONY: peers-env bench-peers

peers-env: $(PEERS_READY) ## Set up .venv-peers with Mooncake Store, LMCache and Valkey

$(PEERS_READY): bench/peers/requirements.txt make/peers.mk | torch-env
	$(call need,/usr/share/doc/libibverbs1,libibverbs1)
	$(call need,/usr/share/doc/librdmacm1,librdmacm1)
	$(call need,/usr/share/doc/libnuma1,libnuma1)
	$(PY) -m venv --clear $(PEERS_VENV)
	valkey=$$(scripts/need-conda valkey-server valkey-server=9.1.0) \
		&& ln -s "$$valkey" $(PEERS_VENV)/bin/
	echo "import site; site.addsitedir('$$($(TORCH_PY) $(SITE_PACKAGES))')" \
		> "$$($(PEERS_VENV)/bin/python $(SITE_PACKAGES))/torch-env.pth"
	$(PEERS_PIP) --requirement $<
	$(PEERS_PIP) --no-deps lmcache==0.5.7.post1
	@touch $@

bench-peers: $(VENV_READY) $(PEERS_READY) native ## Measure beside other caches and the hardware's limits (needs root)
	$(call need,fio,fio)
	$(call need,ip,iproute2)
	env -u PYTHONDONTWRITEBYTECODE $(PY) -m bench.peers --peers-venv $(PEERS_VENV) $(PEERS_ARGS)
