use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::*;
use crate::Address;

const PATIENCE: Duration = Duration::from_secs(60);

fn self_signed(subject: &str, is_ca: IsCa) -> (rcgen::Certificate, KeyPair) {
    let key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    params
        .distinguished_name
        .push(rcgen::DnType::CommonName, subject);
    params.is_ca = is_ca;
    (params.self_signed(&key).unwrap(), key)
}

/// The fault from a server that sends `reply`, and then hangs up without a `close_notify`.
async fn fault_from(
    (certificate, key): &(rcgen::Certificate, KeyPair),
    trusted: &rcgen::Certificate,
    reply: &str,
) -> Fault {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let ca_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&ca_file, trusted.pem()).unwrap();
    let mut site = Site::from(url.parse::<Address>().unwrap());
    site.credentials.ca_file = Some(ca_file.path().to_owned());
    let web = Web::new(&site, None, PATIENCE).unwrap();

    let key = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
    // Making the client has installed it.
    let provider = CryptoProvider::get_default().unwrap().clone();
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key);
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let serve = async {
        let mut stream = BufReader::new(acceptor.accept(listener.accept().await?.0).await?);
        while stream.read_line(&mut String::new()).await? > "\r\n".len() {}
        stream.write_all(reply.as_bytes()).await?;
        stream.flush().await
    };
    let request = Request {
        method: Method::GET,
        path: "/level",
        body: None,
        time_limit: PATIENCE,
        max_reply_bytes: 1024,
    };
    let (fetched, _) = tokio::join!(web.fetch(request), serve);
    fetched.unwrap_err()
}

#[tokio::test]
async fn a_refused_certificate_comes_with_its_fix() {
    let ca = self_signed("ca", IsCa::Ca(BasicConstraints::Unconstrained));
    let stranger = self_signed("stranger", IsCa::NoCa);
    for (server, fix) in [(&ca, "CA:FALSE"), (&stranger, "issuer is not trusted")] {
        let fault = fault_from(server, &ca.0, "").await;
        assert!(
            matches!(&fault, Fault::Unsent(why) if why.contains(fix)),
            "{fault:?}"
        );
    }
}

#[tokio::test]
async fn only_a_reply_of_no_stated_length_is_told_to_state_one() {
    let server = self_signed("instrument", IsCa::NoCa);
    for (reply, advice) in [
        ("HTTP/1.1 200 OK\r\n\r\n12", "have it send `Content-Length`"),
        (
            "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n12",
            "broke off its answer",
        ),
    ] {
        let fault = fault_from(&server, &server.0, reply).await;
        assert!(
            matches!(&fault, Fault::Unanswered(why) if why.contains(advice)),
            "{fault:?}"
        );
    }
}
