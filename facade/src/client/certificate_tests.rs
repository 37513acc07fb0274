//! The client against a server whose certificate it must refuse.

use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::*;

/// The error from a server at 127.0.0.1 whose certificate is for `host` and ends in `last_year`.
async fn error_from(host: &str, last_year: i32) -> MhsError {
    let key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::new([host.to_owned()]).unwrap();
    params.not_after = date_time_ymd(last_year, 1, 1);
    let certificate = params.self_signed(&key).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let client = Client::new([url], None, Some(&certificate.pem())).unwrap();

    let key = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
    // Making the client has installed it.
    let provider = CryptoProvider::get_default().unwrap().clone();
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], key);
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let serve = async { acceptor.accept(listener.accept().await.unwrap().0).await };
    let (answer, _) = tokio::join!(client.descriptor(Duration::from_secs(60)), serve);
    answer.unwrap_err()
}

#[tokio::test]
async fn an_expired_certificate_is_told_from_one_for_another_host() {
    let expired = error_from("127.0.0.1", 2001).await;
    assert_eq!(expired.code, Code::Unavailable);
    assert!(expired.has_reason("certificate_out_of_date"), "{expired:?}");
    let misnamed = error_from("expired.example", 4000).await;
    assert!(misnamed.has_reason("certificate_untrusted"), "{misnamed:?}");
}
