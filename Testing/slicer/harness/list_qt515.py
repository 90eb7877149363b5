"""Rewrite qt515.txt, the Qt classes and members that modules may use.

Slicer builds with Qt 5.15 or Qt 6, and the harness runs on Qt 6, so a name that works here and is listed there is in
both. To allow another class, add it to CLASSES and run this file with PyQt5 5.15 on the path.
"""

from pathlib import Path

from PyQt5 import QtCore, QtGui, QtWidgets

CLASSES = """
    QAbstractButton QAbstractItemView QAbstractScrollArea QAbstractSlider QAbstractSpinBox QAction QApplication
    QBoxLayout QBrush QButtonGroup QByteArray QCheckBox QClipboard QColor QComboBox QCoreApplication QCursor
    QDesktopServices QDialog QDialogButtonBox QDoubleSpinBox QEventLoop QFile QFileDevice QFont QFormLayout QFrame
    QGridLayout QGroupBox
    QGuiApplication QHBoxLayout QHeaderView QIODevice QIcon QImage QKeySequence QLabel QLayout QLineEdit QListView
    QListWidget QListWidgetItem QMainWindow QMenu QMessageBox QObject QPaintDevice QPainter QPalette QPen QPixmap
    QPlainTextEdit QPoint QProgressBar QPushButton QRadioButton QRect QScrollArea QScrollBar QSettings QShortcut QSize
    QSizePolicy QSlider QSpinBox QStackedWidget QStatusBar QTabBar QTabWidget QTableView QTableWidget QTableWidgetItem
    QTextEdit QTimer QToolButton QUrl QVBoxLayout QWidget Qt
"""


def list_members(name):
    (qt_class,) = [getattr(module, name) for module in (QtCore, QtGui, QtWidgets) if hasattr(module, name)]
    return sorted(member for member in vars(qt_class) if not member.startswith("_"))


if __name__ == "__main__":
    lines = [" ".join([name, *list_members(name)]) + "\n" for name in CLASSES.split()]
    Path(__file__).with_name("qt515.txt").write_text("".join(lines))
