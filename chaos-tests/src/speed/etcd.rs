//! Three members of etcd with their default settings, taking puts of 1 KB over HTTP.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use super::load::{Caller, Connection};
use super::program::Program;
use crate::facility::Addresses;
use crate::persist;

pub struct Etcd {
    pub members: Vec<Program>,
    addresses: Addresses,
}

impl Etcd {
    pub async fn start(folder: &Path) -> anyhow::Result<Self> {
        let addresses = Addresses::claim()?;
        let url = |member: u8, port| format!("http://{}", addresses.address(member + 1, port));
        let cluster = [0, 1, 2]
            .map(|it| format!("e{it}={}", url(it, 2380)))
            .join(",");
        let start = |member: u8| {
            let (name, clients, peers) =
                (format!("e{member}"), url(member, 2379), url(member, 2380));
            let mut command = Command::new("etcd");
            command.args(["--name", &name, "--initial-cluster", &cluster]);
            command.args(["--listen-client-urls", &clients]);
            command.args(["--advertise-client-urls", &clients]);
            command.args(["--listen-peer-urls", &peers]);
            command.args(["--initial-advertise-peer-urls", &peers]);
            command.arg("--data-dir").arg(folder.join(&name));
            Program::start(command, &folder.join(format!("{name}.log")))
        };
        let members = (0..3).map(start).collect::<anyhow::Result<_>>();
        let members = members.context("Debian's etcd-server has etcd")?;
        let etcd = Self { members, addresses };
        etcd.leader().await?;
        Ok(etcd)
    }

    fn address(&self, member: usize) -> SocketAddr {
        self.addresses.address(member as u8 + 1, 2379)
    }

    /// Waits until every member answers, and one leads.
    pub async fn leader(&self) -> anyhow::Result<usize> {
        persist(|| async {
            let mut leaders = Vec::new();
            for member in 0..self.members.len() {
                let mut connection = Connection::to(self.address(member), None);
                let status = connection.send("/v3/maintenance/status", Some("{}".to_owned()));
                let status: Value = serde_json::from_str(&status.await?)?;
                ensure!(status["leader"].is_string(), "etcd has no leader");
                let leads = status["leader"] == status["header"]["member_id"];
                leaders.extend(leads.then_some(member));
            }
            leaders.pop().context("etcd has no leader")
        })
        .await
    }

    pub fn caller(&self, member: usize) -> Caller {
        let value = STANDARD.encode([b'x'; 1024]);
        let body = move |_| {
            let key = STANDARD.encode(fastrand::u64(..).to_be_bytes());
            format!(r#"{{"key":"{key}","value":"{value}"}}"#)
        };
        Caller {
            connection: Connection::to(self.address(member), None),
            path: "/v3/kv/put",
            body: Box::new(body),
            success: r#""revision""#,
        }
    }
}
