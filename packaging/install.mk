# `make install`, `make uninstall` and `make deb`. After `make`, none of them needs cargo.

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
SYSTEMDDIR ?= $(PREFIX)/lib
ZSHDIR ?= $(DATADIR)/zsh/site-functions

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
PROGRAMS := $(basename $(notdir $(wildcard bin/*.rs)))
UNITS := $(basename $(notdir $(wildcard packaging/systemd/*.service.in)))
SOURCES := Cargo.lock packaging/manuals.rs $(shell find bin $(dir $(wildcard */Cargo.toml)) -type f)
MANUALS := $(RELEASE)/manuals
FILL := sed -e 's|@BINDIR@|$(BINDIR)|; s|@LIBDIR@|$(LIBDIR)|; s|@INCLUDEDIR@|$(INCLUDEDIR)|' \
	-e 's|@VERSION@|$(VERSION)|'

.PHONY: install uninstall deb test-install

$(MANUALS)/made: $(SOURCES)
	$(MAKE) build

install: $(MANUALS)/made
	$(if $(filter /%,$(PREFIX)),,$(error PREFIX must be an absolute path))
	install -D -m755 -t "$(DESTDIR)$(BINDIR)" $(addprefix $(RELEASE)/,$(PROGRAMS))
	install -D -m644 $(RELEASE)/libxceclient.so "$(DESTDIR)$(LIBDIR)/$(SONAME)"
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libxceclient.so"
	install -m644 -t "$(DESTDIR)$(LIBDIR)" $(RELEASE)/libxceclient.a
	install -D -m644 -t "$(DESTDIR)$(INCLUDEDIR)" include/*.h
	$(FILL) packaging/xceclient.pc.in | \
		install -D -m644 /dev/stdin "$(DESTDIR)$(LIBDIR)/pkgconfig/xceclient.pc"
	install -D -m644 -t "$(DESTDIR)$(DATADIR)/man/man1" $(MANUALS)/man/*
	set -e; for program in $(PROGRAMS); do \
		install -D -m644 $(MANUALS)/completions/$$program.bash \
			"$(DESTDIR)$(DATADIR)/bash-completion/completions/$$program"; \
	done
	install -D -m644 -t "$(DESTDIR)$(DATADIR)/fish/vendor_completions.d" $(MANUALS)/completions/*.fish
	install -D -m644 -t "$(DESTDIR)$(ZSHDIR)" $(MANUALS)/completions/_*
	set -e; for unit in $(UNITS); do \
		$(FILL) packaging/systemd/$$unit.in | \
			install -D -m644 /dev/stdin "$(DESTDIR)$(SYSTEMDDIR)/systemd/system/$$unit"; \
	done
	install -D -m644 packaging/systemd/xce.sysusers "$(DESTDIR)$(SYSTEMDDIR)/sysusers.d/xce.conf"
	install -D -m644 packaging/systemd/xce.logind "$(DESTDIR)$(SYSTEMDDIR)/systemd/logind.conf.d/xce.conf"
	install -D -m644 -t "$(DESTDIR)$(DATADIR)/doc/xce" README.md CHANGELOG.md
	install -D -m644 -t "$(DESTDIR)$(DATADIR)/doc/xce/docs" docs/*
	install -D -m644 -t "$(DESTDIR)$(DATADIR)/doc/xce/conf" conf/*.conf
	install -D -m644 -t "$(DESTDIR)$(DATADIR)/xce" packaging/conf/*.conf

# Settings and state stay.
uninstall:
	set -e; for program in $(PROGRAMS); do \
		rm -f "$(DESTDIR)$(BINDIR)/$$program" "$(DESTDIR)$(ZSHDIR)/_$$program" \
			"$(DESTDIR)$(DATADIR)/bash-completion/completions/$$program" \
			"$(DESTDIR)$(DATADIR)/fish/vendor_completions.d/$$program.fish" \
			"$(DESTDIR)$(DATADIR)/man/man1/$$program".1 "$(DESTDIR)$(DATADIR)/man/man1/$$program"-*.1 \
			"$(DESTDIR)$(SYSTEMDDIR)/systemd/system/$$program.service"; \
	done
	rm -f "$(DESTDIR)$(LIBDIR)"/libxceclient.* "$(DESTDIR)$(LIBDIR)/pkgconfig/xceclient.pc" \
		$(foreach header,$(notdir $(wildcard include/*.h)),"$(DESTDIR)$(INCLUDEDIR)/$(header)") \
		"$(DESTDIR)$(SYSTEMDDIR)/sysusers.d/xce.conf" \
		"$(DESTDIR)$(SYSTEMDDIR)/systemd/logind.conf.d/xce.conf"
	rm -rf "$(DESTDIR)$(DATADIR)/doc/xce" "$(DESTDIR)$(DATADIR)/xce"

deb: $(MANUALS)/made
	@command -v dpkg-shlibdeps > /dev/null || .ci/need dpkg-dev
	rm -rf $(TARGET)/deb
	$(MAKE) install DESTDIR=$(TARGET)/deb/debian/xce PREFIX=/usr SYSTEMDDIR=/lib \
		LIBDIR=/usr/lib/$$(dpkg-architecture -qDEB_HOST_MULTIARCH) \
		ZSHDIR=/usr/share/zsh/vendor-completions
	packaging/deb.sh $(TARGET)/deb $(VERSION) $(TARGET)

test-install: prerequisites
	@.ci/need git pkg-config
	@command -v man > /dev/null || .ci/need man-db
	@command -v systemd-analyze > /dev/null || .ci/need systemd
	tests/install.sh
