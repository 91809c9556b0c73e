//! A file's bytes, from a server or from a mirror's folder.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ureq::Agent;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// How long a server may be silent.
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(30));

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Url(String),
    File(PathBuf),
}

/// It follows redirects, and takes its proxy from the environment.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds quickly with only a C compiler")]
fn agent() -> Agent {
    // The system's own, or those of `SSL_CERT_FILE`, since a company's proxy signs with a root of its own.
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config =
        Agent::config_builder().tls_config(tls.build()).user_agent(concat!("anybatch/", env!("CARGO_PKG_VERSION")));
    config.timeout_resolve(TIMEOUT).timeout_connect(TIMEOUT).timeout_per_read(TIMEOUT).build().new_agent()
}

impl Origin {
    /// The bytes, and how many there will be. Reading fails if a server sends fewer than it promised.
    pub(crate) fn open(&self) -> io::Result<(Box<dyn Read>, Option<u64>)> {
        match self {
            Self::File(path) => {
                let file = File::open(path)?;
                let length = file.metadata()?.len();
                Ok((Box::new(file), Some(length)))
            }
            Self::Url(url) => {
                let body = agent().get(url).call().map_err(ureq::Error::into_io)?.into_body();
                let length = body.content_length();
                Ok((Box::new(body.into_reader()), length))
            }
        }
    }
}

/// Without a URL's user and password, since messages end up in logs.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Url(url) => {
                let (scheme, rest) = url.split_once("://").unwrap_or_default();
                let login = rest.split('/').next().and_then(|authority| authority.rfind('@'));
                write!(f, "{scheme}://{}", &rest[login.map_or(0, |at| at + 1)..])
            }
        }
    }
}
