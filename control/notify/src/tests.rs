//! What is refused before anything is sent. `interop-tests/` sends to real servers.

use serde_json::{Value, json};

use super::*;

async fn refusal(channel: &str, settings: Value) -> String {
    let receiver = serde_json::from_value(json!({ "name": "r", channel: settings })).unwrap();
    check(&receiver).await.unwrap_err().to_string()
}

#[tokio::test]
async fn a_secret_is_taken_only_from_its_own_file_and_is_never_repeated() {
    for url in [
        "https://127.0.0.1/services/T1/hunter2hunter2hunter2",
        "https://127.0.0.1/hook?key=hunter2",
        "https://me:hunter2@127.0.0.1/",
    ] {
        let said = refusal("webhook", json!({ "url": url })).await;
        assert!(said.contains("url_file") && !said.contains("hunter2"));
    }
    let mail = |server: &str, file: &str| json!({ "to": ["a@lab.test"], "server": server, "user": "me", "password_file": file });
    let folder = tempfile::tempdir().unwrap();
    let [token, two_lines] = ["operator.token", "two.secret"].map(|it| folder.path().join(it));
    std::fs::write(&token, "hunter2").unwrap();
    std::fs::write(&two_lines, "hunter2\nhunter2").unwrap();
    for (server, file, cause) in [
        ("smtp://me:hunter2@127.0.0.1", "", "with nothing else"),
        ("smtp://127.0.0.1", "hunter2", "end in `.secret`"),
        ("smtp://127.0.0.1", token.to_str().unwrap(), "`.secret`"),
        ("smtp://127.0.0.1", two_lines.to_str().unwrap(), "one line"),
    ] {
        let said = refusal("mail", mail(server, file)).await;
        assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
    }
    let mut plain = mail("smtp://127.0.0.1", "");
    plain["plaintext"] = true.into();
    assert!(refusal("mail", plain).await.contains("no password"));
}

#[test]
fn a_secrets_file_may_be_saved_as_any_editor_saves_it() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("mail.secret");
    std::fs::write(&file, "\u{feff}pass word\r\n").unwrap();
    assert_eq!(secret::read(file.to_str().unwrap()).unwrap(), "pass word");
}

#[tokio::test]
async fn an_address_cannot_carry_a_header() {
    let mail = json!({ "to": ["a@lab.test\r\nBcc: b@lab.test"], "server": "smtp://127.0.0.1" });
    assert!(refusal("mail", mail).await.contains("no mail address"));
}
