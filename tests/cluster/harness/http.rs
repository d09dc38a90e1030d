//! An API server, as curl sees it.

use std::process::Command;

use serde_json::Value;

use super::{Cluster, Daemon, Ran, until_some};

/// The line that makes `xced` start an API server.
pub const WITH_API: &str = "apiserver.listen = '127.0.0.1:0'\n";

#[derive(Clone)]
pub struct Api<'a> {
    pub cluster: &'a Cluster,
    pub url: String,
    pub token: String,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    head: String,
    pub body: String,
}

impl Cluster {
    /// Through the link of `xcectl web`, as the administrator.
    pub fn api(&self) -> Api<'_> {
        let link = until_some("an API server has joined", || {
            Some(self.run("web")).filter(|ran| ran.code == Some(0))
        });
        let (url, token) = link.stdout.trim().split_once("/#token=").unwrap();
        Api { cluster: self, url: url.into(), token: token.into() }
    }

    /// Writes `cert.pem` and `key.pem`, for an API server on loopback.
    pub fn make_api_certificate(&self) {
        let make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
                    -subj /CN=api -addext subjectAltName=IP:127.0.0.1";
        Ran::of(self.command("openssl").args(make.split_whitespace())).ok();
    }

    /// Starts one more, on a free port.
    pub fn apiserver(&self, arguments: &str) -> (Daemon, Api<'_>) {
        self.ok("access issue --role apiserver -o api.access --force");
        let mut daemon = self.daemon("xce-apiserver", &format!("--access api.access {arguments}"));
        daemon.wait_for_log("ready on");
        let log = daemon.log();
        let url = log.split_once("ready on ").unwrap().1.split_once(';').unwrap().0.into();
        (daemon, Api { cluster: self, url, token: self.ok("access token").trim().into() })
    }
}

impl Api<'_> {
    /// With the token that these options of `xcectl access token` make.
    pub fn with_token(&self, options: &str) -> Self {
        Self {
            token: self.cluster.ok(&format!("access token {options}")).trim().into(),
            ..self.clone()
        }
    }

    fn curl(&self, path: &str, options: &[&str]) -> Command {
        let mut curl = self.cluster.command("curl");
        curl.args(["-sSN", "--max-time", "90", "--oauth2-bearer", &self.token]).args(options);
        curl.arg(format!("{}{path}", self.url));
        curl
    }

    pub fn request(&self, path: &str, options: &[&str]) -> Response {
        let text = Ran::of(self.curl(path, options).args(["-i", "-H", "Expect:"])).ok();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Response { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.request(path, &[]).json(200)
    }

    pub fn post(&self, path: &str, body: Value, options: &[&str]) -> Response {
        self.request(path, &[&["--json", &body.to_string()], options].concat())
    }

    /// Its log is the response so far.
    pub fn follow(&self, path: &str, options: &[&str]) -> Daemon {
        Daemon::spawn(&mut self.curl(path, options), &self.cluster.path(""))
    }
}

impl Response {
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{self:#?}");
        serde_json::from_str(&self.body).unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}
